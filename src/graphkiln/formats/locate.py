"""From the path that a user gives to the file that holds the model's graph, and to its variables."""

import glob
import re
from pathlib import Path, PureWindowsPath

from google.protobuf import text_format

from graphkiln.errors import ModelError, listing
from graphkiln.formats.bundle import Bundle
from graphkiln.formats.pieces import Checkpoint
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.slices import SliceTables
from graphkiln.formats.table import is_table

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
STATE_FILE = "checkpoint"

_MODEL_SUFFIXES = {".engine", ".graphdef", ".h5", ".hdf5", ".keras", ".meta", ".pb", ".pbtxt", ".savedmodel"}
_NEVER_MODELS = {"config.pbtxt", "fingerprint.pb", "keras_metadata.pb", "tfhub_module.pb"}
_CHECKPOINT_ENDING = re.compile(r"(\.meta|\.index|(\.data)?-[\d?]{5}-of-\d{5})$")
_MAX_FOLDER_DEPTH = 4
_MAX_STATE_SIZE = 2**20


def locate(path: Path) -> Path:
    """The file to read for `path`. Where there is none, the error says what is there."""
    try:
        for _ in range(_MAX_FOLDER_DEPTH):
            if path.is_dir():
                path = _in_folder(path)
        if path.is_dir():
            raise ModelError(f"{path} is a folder with no model in it.")
        if path.name == STATE_FILE and (latest := _latest(path)):
            path = latest
        return _graph_for(path)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None


def model_files(graph_file: Path) -> list[Path]:
    """Every file that the model is read from, given the one that `locate` found."""
    files = [graph_file]
    if graph_file.suffix == ".meta" and (checkpoint := open_checkpoint(prefix_of(graph_file))):
        files += checkpoint.files
    elif graph_file.name in SAVED_MODEL_FILES:
        folders = (graph_file.with_name("variables"), graph_file.with_name("assets"))
        files += sorted(path for folder in folders for path in folder.rglob("*"))
    return [path for path in files if path.is_file()]


def prefix_of(path: Path) -> Path:
    """The name that a checkpoint's files share."""
    return path.parent / _CHECKPOINT_ENDING.sub("", path.name)


def open_checkpoint(prefix: Path) -> Checkpoint | None:
    if (bundle := Bundle(prefix)).files:
        return bundle
    shards = sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}-?????-of-?????"))
    return SliceTables(files) if (files := [prefix] if prefix.is_file() else shards) else None


def _in_folder(folder: Path) -> Path:
    if saved_model := _saved_model_in(folder):
        return saved_model
    if folder.name == "variables" and (saved_model := _saved_model_in(folder.parent)):
        return saved_model
    if (latest := _latest(folder / STATE_FILE)) and _meta_file(latest).is_file():
        return _meta_file(latest)
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    # TF Serving and Triton keep each version in a numbered folder, and an Estimator names its exports by the time.
    if versions := [entry for entry in entries if entry.name.isdecimal() and entry.is_dir()]:
        return max(versions, key=lambda entry: int(entry.name))
    models = [entry for entry in entries if _may_be_model(entry)]
    if len(models) == 1:
        return models[0]
    if models:
        raise ModelError(f"{folder} holds several models: {listing(each.name for each in models)}. Give one of them.")
    if indexes := [entry for entry in entries if entry.suffix == ".index"]:
        return indexes[-1]
    raise ModelError(
        f"{folder} has no saved_model.pb, graph or checkpoint. It holds {listing(entry.name for entry in entries)}."
    )


def _may_be_model(entry: Path) -> bool:
    if entry.is_dir():
        return entry.suffix.lower() == ".savedmodel" or _saved_model_in(entry) is not None
    return entry.suffix.lower() in _MODEL_SUFFIXES and entry.name.lower() not in _NEVER_MODELS


def _saved_model_in(folder: Path) -> Path | None:
    return next((folder / name for name in SAVED_MODEL_FILES if (folder / name).is_file()), None)


def _latest(state_file: Path) -> Path | None:
    """The prefix that TensorFlow saved last. Its folder is left out, since it is often that of another machine."""
    if not state_file.is_file() or state_file.stat().st_size > _MAX_STATE_SIZE:
        return None
    try:
        state = text_format.Parse(state_file.read_text("utf-8-sig"), pb.CheckpointState(), allow_unknown_field=True)
    except (ValueError, text_format.ParseError, RecursionError):
        return None
    name = PureWindowsPath(state.model_checkpoint_path).name  # which takes both kinds of slash
    return prefix_of(state_file.parent / name) if name and "\0" not in name else None


def _meta_file(prefix: Path) -> Path:
    return prefix.parent / f"{prefix.name}.meta"


def _graph_for(path: Path) -> Path:
    """For any file of a checkpoint, or its prefix, the graph is in another file."""
    prefix = prefix_of(path)
    if path.is_file() and (path.suffix == ".meta" or (prefix == path and not is_table(path))):
        return path
    if _meta_file(prefix).is_file():
        return _meta_file(prefix)
    if prefix.parent.name == "variables" and (saved_model := _saved_model_in(prefix.parent.parent)):
        return saved_model
    if open_checkpoint(prefix):
        raise ModelError(
            f"The checkpoint {prefix} has weights but no graph: there is no {_meta_file(prefix).name}. If TensorFlow 2 "
            "or Keras wrote it, restore it with the model's own code and export a SavedModel."
        )
    if steps := sorted(path.parent.glob(f"{glob.escape(path.name)}-*.meta")):
        raise ModelError(f"There is no {path}. The checkpoints beside it are {listing(each.stem for each in steps)}.")
    if path.exists() and not path.is_file():
        raise ModelError(f"Cannot read {path}: it is not an ordinary file.")
    return path
