"""What the lowerings to host ops share."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from graphkiln.ir.inference import TypeAndShape
from graphkiln.ir.values import Dim, constant_of, fresh_name, shape_of, static_shape
from graphkiln.ops.registry import Op
from graphkiln.signature import STRING

INDEX = np.dtype(np.int64)

Dims = tuple[Dim | None, ...] | None


def raw(text: str) -> bytes:
    """The bytes of a text attribute."""
    return text.encode(errors="surrogateescape")


def text(op: Op, value: str | Sequence[str]) -> Value:
    """A model's text goes to a host op as an operand, since ONNX's attributes must be UTF-8."""
    return op.constant(raw(value) if isinstance(value, str) else list(map(raw, value)), STRING)


def hosted(op: Op, op_type: str, inputs: Sequence[Value], dtype: Any, shape: Dims, /, **attrs: Any) -> Value:
    """A host op with one output."""
    return op.host(op_type, inputs, [(np.dtype(dtype), shape)], **attrs)[0]


def mapped(op: Op, op_type: str, inputs: Sequence[Value], dtype: Any = STRING, /, **attrs: Any) -> Value:
    """A host op that gives one element for each of its first input."""
    return hosted(op, op_type, inputs, dtype, shape_of(inputs[0]), **attrs)


def size_at(value: Value, axis: int = 0) -> Dim:
    shape = shape_of(value)
    return shape[axis] if shape and axis < len(shape) else fresh_name("n")


def extended(shape: Dims, *sizes: Dim | None) -> Dims:
    return None if shape is None else (*shape, *sizes)


def inner(value: Value, skip: int = 1) -> Dims:
    shape = shape_of(value)
    return None if shape is None else shape[skip:]


def stacked(sizes: Iterable[Dim | None], shape: Dims) -> Dims:
    return None if shape is None else (*sizes, *shape)


def shape_in(sizes: Value) -> Dims:
    """The shape that a vector of sizes stands for, as far as it is known. A negative size is free."""
    if (known := constant_of(sizes)) is not None:
        return tuple(size if size >= 0 else None for size in known.reshape(-1).tolist())
    length = static_shape(sizes)
    return (None,) * length[0] if length else None


def sparse_types(dtype: Any, rank: Dim | None) -> list[TypeAndShape]:
    """The indices, values and shape of a sparse tensor."""
    count = fresh_name("n")
    return [(INDEX, (count, rank)), (np.dtype(dtype), (count,)), (INDEX, (rank,))]


def grouped(values: Sequence[Value], *counts: int) -> list[Sequence[Value]]:
    """An op's inputs as the lists that they are. The last takes all that are left."""
    ends = np.cumsum([0, *counts]).tolist()
    return [values[start:end] for start, end in zip(ends, [*ends[1:], None], strict=True)]
