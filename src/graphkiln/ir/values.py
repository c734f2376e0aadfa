"""Make and read ONNX values and nodes in NumPy's terms."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir
from onnx_ir import Node, Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.signature import STRING, TensorSpec, shape_text

OPSET = 21
IR_VERSION = 10
ORIGIN = "origin"
HOST = "graphkiln.host"
"""The domain of the ops that ONNX lacks, which run in Python."""

Dim = int | str
"""A size, or a symbol for one that is known only at run time. Equal symbols are equal sizes."""

_serial = itertools.count()


class UnknownRankError(UnsupportedError):
    value: Value | None = None
    """The one whose rank was wanted."""


def fresh_name(prefix: str) -> str:
    return f"{prefix}{next(_serial)}"


def new_value(dtype: np.dtype | None, shape: Iterable[Dim | None] | None) -> Value:
    value = Value(name=fresh_name("v"))
    if dtype is not None:
        value.dtype = onnx_ir.DataType.from_numpy(dtype)
    set_shape(value, shape)
    return value


def new_constant(array: np.ndarray) -> Value:
    """Constants belong to no graph until it is written out, so one that loses its last user is simply gone."""
    value = new_value(array.dtype, array.shape)
    value.const_value = onnx_ir.StringTensor(array) if array.dtype == STRING else onnx_ir.Tensor(array)
    return value


def set_shape(value: Value, shape: Iterable[Dim | None] | None) -> None:
    value.shape = None if shape is None else onnx_ir.Shape([fresh_name("n") if d is None else d for d in shape])


def dtype_of(value: Value) -> np.dtype:
    assert value.dtype is not None
    return value.dtype.numpy()


def shape_of(value: Value) -> tuple[Dim, ...] | None:
    if value.shape is None:
        return None
    return tuple(dim if isinstance(dim, int) else str(dim.value) for dim in value.shape)


def dims_of(value: Value) -> tuple[Dim, ...]:
    """The shape, for code that cannot do without its rank."""
    shape = shape_of(value)
    if shape is None:
        error = UnknownRankError("the rank of its input is not known; state the model's input shapes with --shape")
        error.value = value
        raise error
    return shape


def rank_of(value: Value) -> int:
    return len(dims_of(value))


def assume_rank(value: Value, rank: int) -> tuple[Dim, ...]:
    """The shape of an operand that its op takes at this rank only."""
    if value.shape is None:
        set_shape(value, [None] * rank)
    if rank_of(value) != rank:
        raise ModelError(f"its input of shape {shape_text(shape_of(value))} must have {rank} dimensions")
    return dims_of(value)


def static_shape(value: Value) -> tuple[int, ...] | None:
    """The shape, if every size in it is known."""
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else None


def may_agree(first: Sequence[Dim | None], second: Sequence[Dim | None]) -> bool:
    """Whether two shapes can turn out to be the same."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))


def spec_of(value: Value) -> TensorSpec:
    shape = shape_of(value)
    sizes = tuple(dim if isinstance(dim, int) else None for dim in shape or ())
    return TensorSpec(dtype_of(value), None if shape is None else sizes)


def constant_of(value: Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def is_float(value: Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def made_by(value: Value | None, *op_types: str) -> Node | None:
    """The node that gives `value`, if it is one of `op_types`."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in op_types else None


def operands(node: Node) -> list[Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def optional_operand(node: Node, index: int) -> Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attributes(node: Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def origin(node: Node) -> str:
    """The name of the TensorFlow node that `node` came from."""
    return node.metadata_props.get(ORIGIN, "")


def inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)
