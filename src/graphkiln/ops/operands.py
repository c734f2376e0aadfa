"""Operands that lowerings need in a particular form."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir import Builder, groups
from graphkiln.ir.faults import Fault
from graphkiln.ir.lineage import source_of
from graphkiln.ir.sizes import broadcast, sizes_of
from graphkiln.ir.values import Dim, constant_of, dtype_of, inverse, made_by, rank_of, shape_of, static_shape
from graphkiln.signature import zero

INT32, INT64, FLOAT, UINT8 = map(TfType, ("int32", "int64", "float", "uint8"))

Size = int | Value
"""A number, or an int64 vector that holds it at run time."""


def known(value: Value, role: str) -> np.ndarray:
    """The value of an operand that ONNX needs before run time."""
    array = constant_of(value)
    if array is None:
        raise UnsupportedError(f"its {role} must be a constant")
    return array


def known_ints(value: Value, role: str) -> list[int]:
    return known(value, role).reshape(-1).tolist()


def known_int(value: Value, role: str) -> int:
    numbers = known_ints(value, role)
    if len(numbers) != 1:
        raise ModelError(f"its {role} must be one number, not {numbers}")
    return numbers[0]


def int64_vector(op: Builder, value: Value) -> Value:
    """Sizes or axes as ONNX takes them. TensorFlow also allows int32, and a scalar."""
    return op.reshape(op.cast(value, np.int64), [-1])


def positive_axis(axis: int, x: Value) -> int:
    rank = rank_of(x)
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def scalar(op: Builder, value: Value) -> Value:
    return op.reshape(value, np.zeros(0, np.int64))


def entries(op: Builder, value: Value, role: str, like: Iterable[Value] = ()) -> list[Size]:
    """The elements of a short vector, so that those that are known stay so beside those that are not.

    Where the graph does not show its length, it is taken to be as long as the operands that it must be `like`.
    """
    shape = next((each for each in map(static_shape, (value, *like)) if each is not None), None)
    flat = op.reshape(op.cast(value, np.int64), [-1 if shape is None else math.prod(shape)])
    if (array := constant_of(flat)) is not None:
        return array.tolist()
    if (sizes := sizes_of(flat)) is None:
        raise UnsupportedError(f"the length of its {role} must be fixed")
    return [size if isinstance(size, int) else part(op, flat, at, at + 1) for at, size in enumerate(sizes)]


def sizes_in(shape: Value) -> tuple[Dim, ...] | None:
    """The shape that a vector of sizes states, with a symbol for each that is not known."""
    sizes = sizes_of(shape)
    return None if sizes is None or sizes.ndim != 1 else tuple(sizes)


def broadcast_shape(first: Sequence[Dim] | None, second: Sequence[Dim] | None) -> tuple[Dim | None, ...] | None:
    return None if first is None or second is None else tuple(broadcast(first, second))


def vector(op: Builder, *sizes: Size | Iterable[int]) -> Value:
    """Numbers, lists and int64 vectors, joined."""
    pieces = [each if isinstance(each, Value) else np.array(each, np.int64).reshape(-1) for each in sizes]
    if any(isinstance(piece, Value) for piece in pieces):
        return op.Concat(*pieces, axis=0)
    return op.constant(np.concatenate([np.zeros(0, np.int64), *pieces]))


def part(op: Builder, x: Value, start: Size, end: Size = 2**63 - 1, axis: int = 0) -> Value:
    return op.Slice(x, vector(op, start), vector(op, end), [axis])


def size_along(op: Builder, x: Value, axis: int) -> Value:
    """As a vector of one element."""
    return op.Shape(x, start=axis, end=axis + 1 or None)


def count_of(op: Builder, sizes: Value) -> Value:
    """The product of `sizes`, as a vector. Unlike -1 in a reshape, it also serves beside a size of 0."""
    return sizes if static_shape(sizes) == (1,) else op.ReduceProd(sizes)


def positions(op: Builder, count: Value) -> Value:
    return op.Range(0, scalar(op, op.cast(count, np.int64)), 1)


def zero_of(x: Value) -> np.ndarray:
    return zero(dtype_of(x))


def left_aligned(op: Builder, x: Value, other: Value) -> Value:
    """`x` with axes of size 1 added at its end, so that it broadcasts over the first axes of `other`."""
    if shape_of(x) is None or shape_of(other) is None:
        extra = op.Sub(op.Shape(op.Shape(other)), op.Shape(op.Shape(x)))
        return op.reshape(x, vector(op, op.Shape(x), op.Expand(np.ones(1, np.int64), extra)))
    axes = list(range(rank_of(x), rank_of(other)))
    return op.Unsqueeze(x, axes) if axes else x


def move_axis(op: Builder, x: Value, source: int, target: int) -> Value:
    order = list(range(rank_of(x)))
    order.insert(positive_axis(target, x), order.pop(positive_axis(source, x)))
    return op.Transpose(x, perm=order)


def unwrapped(op: Builder, indices: Value) -> Value:
    """Indices among which a negative one fails, as in TensorFlow. ONNX would count it from the end."""
    indices = op.cast(indices, np.int64)
    source = source_of(indices, ("Gather", "Slice", "Transpose", *groups.RESHAPES))
    if made_by(source, "NonZero"):  # which gives none
        return indices
    return op.Where(op.Less(indices, 0), Fault.NEGATIVE_INDEX.index, indices)


class Layout:
    """A `data_format`, and the way from it to ONNX's, which has channels first."""

    def __init__(self, data_format: str) -> None:
        self.rank = len(data_format)
        channels = data_format.index("C")
        self.order = [0, channels, *(axis for axis in range(1, self.rank) if axis != channels)]

    def enter(self, op: Builder, x: Value) -> Value:
        return op.Transpose(x, perm=self.order)

    def leave(self, op: Builder, x: Value) -> Value:
        return op.Transpose(x, perm=inverse(self.order))

    def spatial(self, values: tuple[int, ...], role: str) -> list[int]:
        """The entries of a per-axis attribute for height, width and depth."""
        if len(values) != self.rank or min(values) < 1:
            raise ModelError(f"its {role} {list(values)} must be {self.rank} positive numbers")
        batch, channels, *spatial = (values[axis] for axis in self.order)
        if (batch, channels) != (1, 1):
            raise UnsupportedError(f"{role} over the batch or the channels are not supported")
        return spatial
