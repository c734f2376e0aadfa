"""Ops that stop a run whose data is wrong."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from graphkiln.ir.effects import ASSERT
from graphkiln.ir.values import constant_of, dtype_of, shape_of
from graphkiln.ops.registry import Op, lowers
from graphkiln.signature import STRING


def require(op: Op, condition: Value, *data: Value | str, summarize: int = 8) -> None:
    """Fail the run with an InputError that shows `data`, unless all of `condition` is true."""
    if (array := constant_of(condition)) is None or not array.all():
        shown: Sequence[Value] = [
            op.constant(each.encode(), STRING) if isinstance(each, str) else each for each in data
        ]
        op.host(ASSERT, [condition, *shown], [(np.dtype(bool), ())], summarize=summarize)


@lowers("Assert")
def assertion(op: Op, condition: Value, *data: Value, summarize: int = 3) -> None:
    require(op, condition, *data, summarize=summarize)


@lowers("ToBool")
def truth(op: Op, x: Value) -> Value:
    """A scalar is true unless it is zero or empty. Any other tensor is true if it has elements."""
    if shape_of(x) == () and dtype_of(x) != STRING:
        return op.cast(x, bool)
    return op.host("ToBool", [x], [(np.dtype(bool), ())])[0]
