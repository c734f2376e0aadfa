"""Export a Keras file as a SavedModel, without running any code that it holds: `keras_export.py FILE FOLDER`."""

import json
import re
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from graphkiln.errors import ModelError
from graphkiln.formats.keras import REFUSED

_ADVICE = "Export it as a SavedModel from the program that built it."
_RUN_CODE = {"Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"}


def export(path: Path, folder: Path) -> None:
    archived = zipfile.is_zipfile(path)
    _refuse_code(_archived_config(path) if archived else _hdf5_config(path))
    import keras
    import tensorflow as tf

    with TemporaryDirectory() as scratch:
        link = Path(scratch, "model.keras" if archived else "model.h5")  # Keras goes by the name
        link.symlink_to(path.resolve())
        model = keras.saving.load_model(link, compile=False, safe_mode=True)
    if not getattr(model, "inputs", None):
        raise ModelError(f"it does not state its inputs. {_ADVICE}")

    def serve(*tensors: Any) -> dict[str, Any]:
        given = keras.tree.pack_sequence_as(model.input, tensors) if len(tensors) > 1 else tensors[0]
        results = model(given, training=False)
        if isinstance(results, dict) and not any(map(keras.tree.is_nested, results.values())):
            return results
        names = getattr(model, "output_names", None) or [model.layers[-1].name]
        return dict(zip(_distinct(names), keras.tree.flatten(results), strict=True))

    archive = keras.export.ExportArchive()
    archive.track(model)
    specs = [tf.TensorSpec(each.shape, each.dtype, name) for each, name in _named_inputs(model)]
    archive.add_endpoint("serving_default", serve, input_signature=specs)
    archive.write_out(str(folder), verbose=False)


def _named_inputs(model: Any) -> list[tuple[Any, str]]:
    """By the keys of a model that takes a dict, and otherwise by the names of its input layers."""
    keyed = len(model.inputs) > 1 and isinstance(model.input, dict) and len(model.input) == len(model.inputs)
    names = sorted(model.input) if keyed else [each.name for each in model.inputs]
    return list(zip(model.inputs, names, strict=True))


def _distinct(names: list[str]) -> list[str]:
    """A layer with several outputs is named once for each."""
    return [f"{name}_{earlier}" if (earlier := names[:at].count(name)) else name for at, name in enumerate(names)]


def _archived_config(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("config.json"))


def _hdf5_config(path: Path) -> Any:
    import h5py

    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise ModelError("it holds weights but no model. Save it with model.save, not model.save_weights.")
        return json.loads(file.attrs["model_config"])


def _refuse_code(config: Any) -> None:
    """Keras's safe mode refuses these too. Here it is said in our user's terms, and holds for every release."""
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            kind, module = str(item.get("class_name")), str(item.get("module") or "keras")
            if kind in _RUN_CODE:
                raise ModelError(f"its {kind} layer holds code, and graphkiln runs no code from a model. {_ADVICE}")
            if "class_name" in item and module.split(".")[0] not in ("keras", "builtins"):
                raise ModelError(f"it needs {kind} from the Python module {module!r}, which is not Keras's. {_ADVICE}")
            # How a model was trained is not loaded, so a loss of the user's own does no harm.
            pending += (value for key, value in item.items() if key != "compile_config")


def main() -> None:
    try:
        export(Path(sys.argv[1]), Path(sys.argv[2]))
    except ModelError as error:
        print(f"\n{error}")
        sys.exit(REFUSED)
    except Exception as error:  # Keras raises every kind for a file that it cannot read
        while isinstance(error.__context__, Exception) and "could not be deserialized" in str(error):
            error = error.__context__
        reason = re.split(r"\.\s", " ".join(str(error).split()))[0][:300]
        print(f"\nKeras says: {reason.rstrip('.')}. {_ADVICE}")
        sys.exit(REFUSED)


if __name__ == "__main__":
    main()
