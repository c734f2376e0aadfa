"""Export a Keras file as a SavedModel, without running any code that it holds: `keras_export.py FILE FOLDER`."""

import importlib
import json
import re
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from graphkiln.errors import ModelError, install_command
from graphkiln.formats.keras import REFUSED
from graphkiln.formats.keras_safety import ADVICE, check_config, check_weights

_ARCHIVED_WEIGHTS = "model.weights.h5"


def export(path: Path, folder: Path) -> None:
    archived = zipfile.is_zipfile(path)
    config, version = _read_archive(path) if archived else _read_hdf5(path)
    check_config(config)
    keras = _keras_that_wrote(version)
    import tensorflow as tf

    with TemporaryDirectory() as scratch:
        link = Path(scratch, "model.keras" if archived else "model.h5")  # Keras goes by the name
        link.symlink_to(path.resolve())
        model = keras.models.load_model(str(link), compile=False, safe_mode=True)
    if not getattr(model, "inputs", None):
        raise ModelError(f"it does not state its inputs. {ADVICE}")

    def serve(*tensors: Any) -> dict[str, Any]:
        given = tf.nest.pack_sequence_as(model.input, tensors) if len(tensors) > 1 else tensors[0]
        results = model(given, training=False)
        if isinstance(results, dict) and not any(map(tf.nest.is_nested, results.values())):
            return results
        names = getattr(model, "output_names", None) or [model.layers[-1].name]
        return dict(zip(_distinct(names), tf.nest.flatten(results), strict=True))

    archive = keras.export.ExportArchive()
    archive.track(model)
    specs = [tf.TensorSpec(each.shape, each.dtype, name) for each, name in _named_inputs(model)]
    archive.add_endpoint("serving_default", serve, input_signature=specs)
    archive.write_out(str(folder))


def _keras_that_wrote(version: str) -> Any:
    """Keras 3 cannot read most files of Keras 2, and gives other answers for some: it redefined `hard_sigmoid`."""
    if not version.startswith(("0.", "1.", "2.")):
        return importlib.import_module("keras")
    try:
        return importlib.import_module("tf_keras")
    except ModuleNotFoundError:
        raise ModelError(f"Keras {version} wrote it. Add that with: {install_command('tensorflow')}") from None


def _named_inputs(model: Any) -> list[tuple[Any, str]]:
    """By the keys of a model that takes a dict, and otherwise by the names of its input layers."""
    keyed = len(model.inputs) > 1 and isinstance(model.input, dict) and len(model.input) == len(model.inputs)
    names = sorted(model.input) if keyed else [each.name for each in model.inputs]
    return list(zip(model.inputs, names, strict=True))


def _distinct(names: list[str]) -> list[str]:
    """A layer with several outputs is named once for each."""
    return [f"{name}_{earlier}" if (earlier := names[:at].count(name)) else name for at, name in enumerate(names)]


def _read_archive(path: Path) -> tuple[Any, str]:
    """The model's layers, and the version of Keras that wrote them."""
    import h5py

    with zipfile.ZipFile(path) as archive:
        if _ARCHIVED_WEIGHTS in archive.namelist():
            with archive.open(_ARCHIVED_WEIGHTS) as member, h5py.File(member, "r") as file:
                check_weights(file)
        return json.loads(archive.read("config.json")), json.loads(archive.read("metadata.json"))["keras_version"]


def _read_hdf5(path: Path) -> tuple[Any, str]:
    import h5py

    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise ModelError("it holds weights but no model. Save it with model.save, not model.save_weights.")
        check_weights(file)
        version = file.attrs.get("keras_version", "2.0")
        return json.loads(file.attrs["model_config"]), version.decode() if isinstance(version, bytes) else version


def main() -> None:
    try:
        export(Path(sys.argv[1]), Path(sys.argv[2]))
    except ModelError as error:
        print(f"\n{error}")
        sys.exit(REFUSED)
    except Exception as error:  # Keras raises every kind for a file that it cannot read
        while isinstance(error.__context__, Exception) and re.search("deserializ(ed|ing)", str(error)):
            error = error.__context__
        reason = re.split(r"\.\s", " ".join(str(error).split()))[0][:300]
        print(f"\nKeras says: {reason.rstrip('.')}. {ADVICE}")
        sys.exit(REFUSED)


if __name__ == "__main__":
    main()
