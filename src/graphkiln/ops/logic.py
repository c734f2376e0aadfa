"""Comparisons, truth values, and choosing by them."""

from onnx_ir import Value

from graphkiln.ir.values import shape_of
from graphkiln.ops.operands import left_aligned
from graphkiln.ops.registry import Op, lowers

_RENAMED = {
    "Greater": "Greater",
    "GreaterEqual": "GreaterOrEqual",
    "Less": "Less",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalOr": "Or",
}
_TESTS = {"IsInf": "IsInf", "IsNan": "IsNaN", "LogicalNot": "Not"}


@lowers(*_RENAMED)
def binary(op: Op, x: Value, y: Value) -> Value:
    return op.emit(_RENAMED[op.node.op], [x, y])[0]


@lowers(*_TESTS)
def unary(op: Op, x: Value) -> Value:
    return op.emit(_TESTS[op.node.op], [x])[0]


@lowers("Equal")
def equal(op: Op, x: Value, y: Value, *, incompatible_shape_error: bool = True) -> Value:
    """Without `incompatible_shape_error`, which is how `==` is traced, shapes that clash are simply unequal."""
    pairs = zip(reversed(shape_of(x) or ()), reversed(shape_of(y) or ()), strict=False)
    clash = any(isinstance(a, int) and isinstance(b, int) and a != b and 1 not in (a, b) for a, b in pairs)
    return op.constant(False) if clash and not incompatible_shape_error else op.Equal(x, y)


@lowers("NotEqual")
def not_equal(op: Op, x: Value, y: Value, *, incompatible_shape_error: bool = True) -> Value:
    return op.Not(equal(op, x, y, incompatible_shape_error=incompatible_shape_error))


@lowers("ApproximateEqual")
def nearly_equal(op: Op, x: Value, y: Value, *, tolerance: float = 1e-5) -> Value:
    return op.LessOrEqual(op.Abs(op.Sub(x, y)), tolerance)


@lowers("IsFinite")
def is_finite(op: Op, x: Value) -> Value:
    return op.Not(op.Or(op.IsNaN(x), op.IsInf(x)))


@lowers("SelectV2")
def select(op: Op, condition: Value, x: Value, y: Value) -> Value:
    return op.Where(condition, x, y)


@lowers("Select")
def select_rows(op: Op, condition: Value, x: Value, y: Value) -> Value:
    """The older op lets a vector choose whole rows."""
    whole = shape_of(condition) is not None and len(shape_of(condition) or ()) != 1
    return op.Where(condition if whole else left_aligned(op, condition, x), x, y)
