"""Keras's `.h5` and `.keras` files. They hold layers and no graph, so Keras itself exports them to a SavedModel.

That happens in a process of its own, which keeps TensorFlow's memory and settings out of this one.
"""

import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from graphkiln.errors import ModelError, UnsupportedError, install_command

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
REFUSED = 3
"""The exporter's exit status when its last line says what is wrong with the model."""


def is_keras(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            start = stream.read(len(HDF5_MAGIC))
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                return {"config.json", "metadata.json"} <= set(archive.namelist())
    except OSError:
        return False
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise ModelError(f"{path} is a zip archive that is truncated or damaged.") from None
    return start == HDF5_MAGIC


def export(path: Path) -> TemporaryDirectory[str]:
    """A folder that holds the model as a SavedModel."""
    if not all(map(importlib.util.find_spec, ("keras", "tensorflow"))):
        raise UnsupportedError(
            f"{path} is a Keras file, which only Keras can read. Export the model as a SavedModel, which needs "
            f"nothing more, or add Keras with: {install_command('tensorflow')}"
        )
    folder = TemporaryDirectory(prefix="graphkiln-")
    settings = {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3"}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    # With -P, no module is imported from the current folder, which may have come with the model.
    command = [sys.executable, "-P", "-m", "graphkiln.formats.keras_export", str(path), folder.name]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, errors="replace")
    if done.returncode:
        folder.cleanup()
        lines = (done.stdout if done.returncode == REFUSED else done.stderr).strip().splitlines()
        raise ModelError(f"Cannot read the Keras model {path}: {lines[-1] if lines else 'Keras crashed.'}")
    return folder
