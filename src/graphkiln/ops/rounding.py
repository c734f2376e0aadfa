"""The ways to round a tie that ONNX lacks. Its own Round goes to the even neighbour."""

from onnx_ir import Value

from graphkiln.ir import Builder


def round_half_up(op: Builder, x: Value) -> Value:
    """Not `floor(x + 0.5)`, whose sum is itself rounded."""
    below = op.Floor(x)
    return op.Where(op.Less(op.Sub(x, below), 0.5), below, op.Add(below, 1))


def round_half_away(op: Builder, x: Value) -> Value:
    """C's `round`."""
    return op.Mul(op.Sign(x), round_half_up(op, op.Abs(x)))
