"""The ONNX graphs that every later stage works on: building, typing, folding, copying and storing them."""

from graphkiln.ir.builder import Builder
from graphkiln.ir.model import Model

__all__ = ["Builder", "Model"]
