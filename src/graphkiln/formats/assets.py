"""The files that a model may read: its vocabularies and the like, and none outside its own folder."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from google.protobuf.message import DecodeError

from graphkiln.errors import ModelError
from graphkiln.formats.schemas import tensorflow as pb

MAX_ASSET_SIZE = 2**30

_ASSETS = "assets"


def asset_paths(meta_graph: Any) -> dict[str, str]:
    """Each tensor that stands for an asset, with the asset's path from the model's folder."""
    listed = meta_graph.collection_def.get("saved_model_assets", pb.CollectionDef()).any_list.value
    try:
        assets = meta_graph.asset_file_def or [pb.AssetFileDef.FromString(each.value) for each in listed]
    except DecodeError:
        raise ModelError("The model's list of assets is damaged.") from None
    return {asset.tensor_info.name: f"{_ASSETS}/{asset.filename}" for asset in assets}


@dataclass(frozen=True)
class Assets:
    graph_file: Path

    def read(self, name: str) -> bytes:
        """A graph keeps the path that the file had in training. Of that, only the last part counts here."""
        folder, last = self.graph_file.parent, PureWindowsPath(name).name
        places = [folder / _ASSETS / last, folder / last]
        if PurePosixPath(name).parts[:1] == (_ASSETS,):
            places.insert(0, folder / name)
        try:
            path = next((place.resolve() for place in places if place.is_file()), None)
            if path is None:
                raise ModelError(
                    f"it reads {name!r}, and may read only the model's own files; put {last!r} in {folder}"
                )
            # In a cache, each of a model's files is a link into one folder.
            if not path.is_relative_to(folder.resolve()) and path.parent != self.graph_file.resolve().parent:
                raise ModelError(f"it reads {name!r}, which leads out of the model's folder; copy the file in")
            if path.stat().st_size > MAX_ASSET_SIZE:
                raise ModelError(f"its file {name!r} is over the limit of {MAX_ASSET_SIZE >> 30} GB")
            return path.read_bytes()
        except OSError as error:
            raise ModelError(f"its file {name!r} cannot be read ({error.strerror})") from None
