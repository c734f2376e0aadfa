"""Build fast engines from TensorFlow models, and serve them."""

import os
from typing import TYPE_CHECKING

from graphkiln.errors import DeviceError, GraphkilnError, InputError, ModelError, UnsupportedError, VerificationError

if TYPE_CHECKING:
    from graphkiln.engine import Engine, Thresholds, build, check, load, load_op_library

# Or ONNX Runtime keeps an id for the machine, and reports to its maker from the moment it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "DeviceError",
    "Engine",
    "GraphkilnError",
    "InputError",
    "ModelError",
    "Thresholds",
    "UnsupportedError",
    "VerificationError",
    "build",
    "check",
    "load",
    "load_op_library",
]

if not TYPE_CHECKING:  # a type checker that saw this would accept any name

    def __getattr__(name: str) -> object:
        # Imported on first use, so that `graphkiln --help` and the kernel compiler's workers start at once.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from graphkiln import engine

        return getattr(engine, name)
