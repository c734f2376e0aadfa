"""A version's files, as they were at one moment, in Ray's object store.

So a replica needs no shared disk and no credentials, and one that starts a week later serves the very same model.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import ray

from graphkiln.errors import ModelError
from graphkiln.formats.locate import SAVED_MODEL_FILES, locate
from graphkiln.serve.files.cache import source_files
from graphkiln.serve.files.config import triton
from graphkiln.serve.files.layout import Source, require_model
from graphkiln.serve.files.warmup import RECORDS_FILE
from graphkiln.serve.settings import Settings


@dataclass(frozen=True)
class Parcel:
    """Its paths are absolute ones of the server's machine."""

    source: Source
    """Its config is serialized, since a message of our private pool cannot be pickled."""
    settings: Settings
    files: dict[Path, Any]


def pack(source: Source, settings: Settings) -> Parcel:
    require_model(source)
    is_lone = settings.model is not None and source.path.is_relative_to(settings.model)
    path, files = source.path, list(source.stamps)
    if source.origin == "lone":  # Its folder may hold anything else.
        graph_file = locate(path)
        path = graph_file.parent if graph_file.name in SAVED_MODEL_FILES else graph_file
        files = [*source_files(graph_file), path / RECORDS_FILE, path / "batching_params.pbtxt"]
    if source.config.model_warmup:
        files += (source.folder / "warmup").rglob("*")
    batching = settings.batching_parameters_file and _absolute(settings.batching_parameters_file)
    if batching and source.origin != "repository":
        batching.stat()
        files.append(batching)
    # A stray file may be unreadable. One that the model needs will be missed by name.
    readable = [file for file in files if os.access(file, os.R_OK) and file.is_file()]
    stored = {_absolute(file): ray.put(np.fromfile(file, np.uint8)) for file in readable}
    if source.has_changed():
        raise ModelError("Its files changed while they were being read.")
    source = replace(source, config=source.config.SerializeToString())
    return Parcel(
        replace(source, folder=_absolute(source.folder), path=_absolute(path), watched=None, stamps={}),
        replace(
            settings,
            token=None,
            model=_absolute(path) if is_lone else None,
            batching_parameters_file=batching,
            cache_dir=settings.cache_dir and _absolute(settings.cache_dir),
        ),
        stored,
    )


@contextmanager
def unpacked(parcel: Parcel) -> Iterator[tuple[Source, Settings, str]]:
    """The source and the settings for a copy of the files, and what has been put before each of their paths."""
    with tempfile.TemporaryDirectory(prefix="graphkiln-") as root:

        def moved(path: Any) -> Any:
            return path and Path(root + str(path))

        for file, content in parcel.files.items():
            moved(file).parent.mkdir(parents=True, exist_ok=True)
            moved(file).write_bytes(ray.get(content))
        source = replace(parcel.source, config=triton.ModelConfig.FromString(parcel.source.config))
        settings = parcel.settings
        yield (
            replace(source, folder=moved(source.folder), path=moved(source.path)),
            replace(
                settings, model=moved(settings.model), batching_parameters_file=moved(settings.batching_parameters_file)
            ),
            root,
        )


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (a link keeps its name)
