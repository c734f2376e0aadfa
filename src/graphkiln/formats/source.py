"""Find out what kind of model a path holds, and read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from graphkiln.errors import ModelError, listing
from graphkiln.formats.bundle import Bundle
from graphkiln.formats.schemas import tensorflow as pb

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
MAX_FILE_SIZE = 2**31 - 1  # protobuf's own limit


@dataclass(frozen=True)
class Source:
    """A model as TensorFlow wrote it."""

    kind: Literal["graphdef", "saved_model"]
    meta_graph: Any
    """A MetaGraphDef. For a bare GraphDef, only its `graph_def` is set."""
    variables: Bundle | None = None


def read_source(path: Path, tags: Sequence[str] | None = None) -> Source:
    if path.is_dir():
        path = _saved_model_file(path)
    content = _read_file(path)
    saved_model = _parse(pb.SavedModel(), content)
    if saved_model and saved_model.meta_graphs and all(_has_nodes(m.graph_def) for m in saved_model.meta_graphs):
        variables = Bundle(path.parent / "variables" / "variables")
        return Source("saved_model", _tagged(saved_model.meta_graphs, tags), variables)

    meta_graph = pb.MetaGraphDef()
    if _parse(meta_graph.graph_def, content) and _has_nodes(meta_graph.graph_def):
        if tags is not None:
            raise ModelError(f"{path} is a GraphDef, which has no tags.")
        return Source("graphdef", meta_graph)
    raise ModelError(f"{path} is not a TensorFlow GraphDef or SavedModel: {_what_it_is(content)}.")


def _saved_model_file(folder: Path) -> Path:
    for name in SAVED_MODEL_FILES:
        if (folder / name).is_file():
            return folder / name
    held = listing(sorted(entry.name for entry in folder.iterdir()))
    raise ModelError(f"{folder} is not a SavedModel: it has no saved_model.pb. It holds {held}.")


def _read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_SIZE:
            raise ModelError(f"{path} is not a TensorFlow graph: no graph file can be over 2 GB.")
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None


def _parse(message: Any, content: bytes) -> Any:
    """`message` filled from the binary or the text form, or None."""
    try:
        message.ParseFromString(content)
        return message
    except DecodeError:
        message.Clear()
    try:
        return text_format.Parse(content.decode("utf-8-sig"), message, allow_unknown_field=True)
    except (UnicodeDecodeError, text_format.ParseError, RecursionError):
        return None


def _has_nodes(graph_def: Any) -> bool:
    return bool(graph_def.node) and all(node.name and node.op for node in graph_def.node)


def _tagged(meta_graphs: Sequence[Any], tags: Sequence[str] | None) -> Any:
    if tags is None and len(meta_graphs) == 1:
        return meta_graphs[0]
    wanted = {"serve"} if tags is None else set(tags)
    for meta_graph in meta_graphs:
        if set(meta_graph.meta_info_def.tags) == wanted:
            return meta_graph
    offered = listing(",".join(meta_graph.meta_info_def.tags) for meta_graph in meta_graphs)
    raise ModelError(f"The SavedModel has no graph tagged {','.join(sorted(wanted))!r}. Its tag sets are {offered}.")


_FIRST_BYTES = {
    b"\x89HDF": "it is an HDF5 file, such as Keras writes; export it as a SavedModel",
    b"PK\x03\x04": "it is a zip archive",
    b"\x1f\x8b": "it is compressed with gzip",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
}


def _what_it_is(content: bytes) -> str:
    if not content:
        return "it is empty"
    if content[4:8] == b"TFL3":
        return "it is a TensorFlow Lite model"
    known = (kind for start, kind in _FIRST_BYTES.items() if content.startswith(start))
    return next(known, "it is truncated or damaged, or is another kind of file")
