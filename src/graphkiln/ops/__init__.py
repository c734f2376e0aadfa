"""Stage 3: each TensorFlow op, written once as ONNX nodes. A module holds one family."""

import importlib
import pkgutil

from graphkiln.ops.lower import lower
from graphkiln.ops.registry import LOWERINGS

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["LOWERINGS", "lower"]
