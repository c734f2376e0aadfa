"""Operands that lowerings need in a particular form."""

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir import Builder
from graphkiln.ir.values import constant_of, inverse, rank_of


def known(value: Value, role: str) -> np.ndarray:
    """The value of an operand that ONNX needs before run time."""
    array = constant_of(value)
    if array is None:
        raise UnsupportedError(f"its {role} must be a constant")
    return array


def known_ints(value: Value, role: str) -> list[int]:
    return known(value, role).reshape(-1).tolist()


def int64_vector(op: Builder, value: Value) -> Value:
    """Sizes or axes as ONNX takes them. TensorFlow also allows int32, and a scalar."""
    return op.reshape(op.cast(value, np.int64), [-1])


def positive_axis(axis: int, x: Value) -> int:
    rank = rank_of(x)
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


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
