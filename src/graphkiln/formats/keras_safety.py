"""Refuse a Keras file that would make Keras run code, or read another file, as it is loaded.

Keras's own safe mode covers only part of this, and less in Keras 2.
"""

import builtins
import re
from collections.abc import Iterator
from typing import Any

from graphkiln.errors import ModelError

ADVICE = "Export it as a SavedModel from the program that built it."

_RUN_CODE = frozenset(
    "ClassMethod FlaxLayer InstanceMethod InstanceProperty JaxLayer Lambda TFSMLayer TorchModuleWrapper "
    "__lambda__".split()
)
_OWN_MODULES = ("builtins", "keras", "tf_keras")
# Where TensorFlow defines the functions that do nothing but compute.
_ARITHMETIC = re.compile(
    r"tensorflow\.python\.(framework\.tensor_conversion|ops\.(linalg\.linalg_impl|signal\.\w+|\w+_override\w*|override_\w+"
    r"|weak_tensor_ops|(gen_)?(array|bitwise|clip|image|linalg|manip|math|nn|random|sort|special_math|spectral)_\w+))"
)


def check_config(config: Any) -> None:
    for item in _objects_in(config):
        kind, module, settings = str(item["class_name"]), str(item.get("module") or "keras"), item.get("config")
        if kind in _RUN_CODE:
            raise ModelError(f"its {kind} layer holds code, and graphkiln runs no code from a model. {ADVICE}")
        if module.split(".")[0] not in _OWN_MODULES:
            raise ModelError(f"it needs {kind} from the Python module {module!r}, which is not Keras's. {ADVICE}")
        if kind == "function" and not _is_activation(module, str(settings)):
            raise ModelError(f"it calls the function {settings!r}, which is no activation of Keras's. {ADVICE}")
        if isinstance(settings, dict):
            _check_settings(kind, settings)


def check_weights(file: Any) -> None:
    """In HDF5, a link or an array may stand for the content of any other file."""
    import h5py

    def leads_out(name: str, link: Any) -> bool | None:
        if not isinstance(link, h5py.HardLink):
            return True
        return (isinstance(item := file[name], h5py.Dataset) and bool(item.external or item.is_virtual)) or None

    if file.visititems_links(leads_out):
        raise ModelError("its weights link to another file, and a model may read only its own.")


def _objects_in(config: Any) -> Iterator[dict[str, Any]]:
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            if "class_name" in item:
                yield item
            # How a model was trained is not loaded, so a loss of the user's own does no harm.
            pending += (value for key, value in item.items() if key != "compile_config" or item is not config)


def _is_activation(module: str, name: str) -> bool:
    return not hasattr(builtins, name) if module == "builtins" else "activations" in module.split(".")


def _check_settings(kind: str, settings: dict[str, Any]) -> None:
    if any(isinstance(settings.get(key), str) for key in ("idf_weights", "vocabulary")):
        raise ModelError(f"its {kind} layer reads a file, and a model may read only its own. {ADVICE}")
    # Keras 2 makes a layer of each TensorFlow function that is called on its tensors.
    if "function" in settings or "node_def" in settings:
        from tensorflow.python.util.tf_export import get_symbol_from_name

        name = str(settings["function"] if "function" in settings else f"raw_ops.{settings['node_def']['op']}")
        module = getattr(get_symbol_from_name(name), "__module__", "")
        if not _ARITHMETIC.fullmatch(module) or name == "raw_ops.ImmutableConst":
            raise ModelError(f"its {kind} layer calls tf.{name}, which is not known only to compute. {ADVICE}")
