"""An op's checks of its own operands.

They stay inside the ONNX graph, in the way that `ir.faults` describes, and so cost no step on the host. The model's own
assertions, which show data and must run even if nothing reads them, are `ir.effects.require`.
"""

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir import Builder
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import constant_of, shape_of
from graphkiln.ops.operands import sizes_in


def guarded(op: Builder, value: Value, condition: Value, fault: Fault) -> Value:
    """`value`, which fails whoever reads it unless all of `condition` is true. It is copied, so best small."""
    if (known := constant_of(condition)) is not None:
        if not known.all():
            raise ModelError(fault.value)
        return value
    index = op.Where(op.ReduceMin(condition, keepdims=0), np.int64(0), np.int64(fault.index))
    return op.Gather(op.Unsqueeze(value, [0]), index)


def within(op: Builder, x: Value, low: Value | int, high: Value | int) -> Value:
    """Whether `low <= x < high`."""
    return op.And(op.GreaterOrEqual(x, low), op.Less(x, high))


def reshaped_exactly(op: Builder, x: Value, sizes: Value) -> Value:
    """`x`, which must already have these `sizes`."""
    if shape_of(x) is not None and shape_of(x) == sizes_in(sizes):
        return x
    return op.reshape(
        x, guarded(op, sizes, op.Equal(op.reshape(op.Shape(x), op.Shape(sizes)), sizes), Fault.SHAPE_MISMATCH)
    )
