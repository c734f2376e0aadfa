"""A node's attributes as Python values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.formats.tensors import TfType, decode_shape, decode_tensor

# Attributes with a leading underscore are notes for TensorFlow's runtime. Only these tell us anything.
_USEFUL_NOTES = {"_output_shapes"}


@dataclass(frozen=True)
class FunctionRef:
    """A function of the graph's library, with the attributes that it is called with."""

    name: str
    attrs: dict[str, Any]


def decode_attrs(attrs: Mapping[str, Any], of_caller: Mapping[str, Any]) -> dict[str, Any]:
    """Inside a function, an attribute may stand for one `of_caller`."""
    return {
        name: _decode(attrs[name], of_caller) for name in attrs if not name.startswith("_") or name in _USEFUL_NOTES
    }


def check_kinds(op: str, attrs: Mapping[str, Any]) -> None:
    """For the attributes that are read before any lowering sees them."""
    for name in ("T", "dtype", "is_training", "shape", "shared_name"):
        if isinstance(attrs.get(name), np.ndarray):
            raise ModelError(f"its attribute {name!r} is a tensor")
    if op.startswith(("Placeholder", "Variable", "VarHandleOp")):
        shape = attrs.get("shape")
        if shape is not None and not (isinstance(shape, tuple) and all(isinstance(size, int | None) for size in shape)):
            raise ModelError("its attribute 'shape' is not a shape")


def _decode(value: Any, of_caller: Mapping[str, Any]) -> Any:
    kind = value.WhichOneof("value")
    if kind == "placeholder":
        if value.placeholder not in of_caller:
            raise ModelError(f"its function is called without the attribute {value.placeholder!r}")
        return of_caller[value.placeholder]
    if kind in ("list", None):
        fields = value.list.ListFields()
        return tuple(_decode_item(field.name, item, of_caller) for field, items in fields for item in items)
    return _decode_item(kind, getattr(value, kind), of_caller)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    # Some hold raw bytes, which `encode(errors="surrogateescape")` gives back.
    "s": lambda text: text.decode(errors="surrogateescape"),
    "type": TfType.numbered,
    "shape": decode_shape,
    "tensor": lambda tensor: decode_tensor(tensor) if TfType.numbered(tensor.dtype).is_array else None,
}


def _decode_item(kind: str, item: Any, of_caller: Mapping[str, Any]) -> Any:
    if kind == "func":
        return FunctionRef(item.name, decode_attrs(item.attr, of_caller))
    return _DECODERS[kind](item) if kind in _DECODERS else item
