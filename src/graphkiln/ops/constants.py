"""Constants, and ops that hand their input on."""

import numpy as np
from onnx_ir import Value

from graphkiln.errors import UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ops.registry import Op, lowers
from graphkiln.signature import Shape


@lowers("Const")
def const(op: Op, *, value: np.ndarray | None, dtype: TfType | None = None) -> Value:
    if not isinstance(value, np.ndarray):
        raise UnsupportedError(f"constants of type {dtype.name if dtype else 'unknown'} are not supported")
    if value.size > 1 and not any(value.strides):  # the file holds one element for all of them
        return op.Expand(np.array(value.flat[0], value.dtype), list(value.shape))
    return op.constant(value)


@lowers("DebugGradientIdentity", "DeepCopy", "GuaranteeConst", "Identity", "ReadVariableOp", "Snapshot", "StopGradient")
def identity(op: Op, x: Value) -> Value:
    return x


@lowers("PreventGradient")
def without_gradient(op: Op, x: Value, *, message: str = "") -> Value:
    return x


@lowers("IdentityN")
def identities(op: Op, *values: Value) -> tuple[Value, ...]:
    return values


@lowers("PlaceholderWithDefault")
def default(op: Op, x: Value, *, shape: Shape | None) -> Value:
    return x


@lowers("NoOp")
def nothing(op: Op) -> None:
    pass
