"""The ops that ONNX lacks, in Python. A module holds one family."""

import importlib
import pkgutil

from graphkiln.runtime.host.runner import HostRunner

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["HostRunner"]
