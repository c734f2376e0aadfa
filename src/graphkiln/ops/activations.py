"""Activations."""

import math

import numpy as np
from onnx_ir import Value

from graphkiln.ir.values import constant_of, dtype_of, is_float, made_by, operands
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.transcendental import ERFC_OF, expm1, log1p

SELU_SCALE, SELU_FLOOR = 1.0507009873554805, 1.7580993408473768


def _is_double(x: Value) -> bool:
    """ONNX Runtime has most activations for single precision alone."""
    return dtype_of(x) == np.float64


@lowers("Relu", "Sigmoid")
def same_name(op: Op, x: Value) -> Value:
    return op.emit(op.node.op, [x])[0] if is_float(x) else op.Max(x, 0)


@lowers("Relu6")
def relu6(op: Op, x: Value) -> Value:
    return op.Clip(x, 0, 6)


@lowers("LeakyRelu")
def leaky_relu(op: Op, x: Value, *, alpha: float = 0.2) -> Value:
    return op.Where(op.Greater(x, 0), x, op.Mul(x, alpha)) if _is_double(x) else op.LeakyRelu(x, alpha=alpha)


@lowers("Elu")
def elu(op: Op, x: Value) -> Value:
    return op.Where(op.Less(x, 0), expm1(op, x), x) if _is_double(x) else op.Elu(x)


@lowers("Selu")
def selu(op: Op, x: Value) -> Value:
    if _is_double(x):
        return op.Where(op.Less(x, 0), op.Mul(expm1(op, x), SELU_FLOOR), op.Mul(x, SELU_SCALE))
    return op.Selu(x)


@lowers("Softplus")
def softplus(op: Op, x: Value) -> Value:
    return op.Add(op.Relu(x), log1p(op, op.Exp(op.Neg(op.Abs(x))))) if _is_double(x) else op.Softplus(x)


@lowers("Softsign")
def softsign(op: Op, x: Value) -> Value:
    return op.Div(x, op.Add(op.Abs(x), 1)) if _is_double(x) else op.Softsign(x)


@lowers("Softmax", "LogSoftmax")
def softmax(op: Op, x: Value) -> Value:
    return op.emit(op.node.op, [x], {"axis": -1})[0]


def gelu_in(op: Op, half: Value, tail: Value) -> Value | None:
    """The product of these as one op, if it is `tf.nn.gelu`'s `0.5 * x * erfc(-x * sqrt(0.5))`."""
    if ERFC_OF not in tail.meta or (x := _unscaled(half, 0.5)) is None:
        return None
    negation = made_by(_unscaled(tail.meta[ERFC_OF], math.sqrt(0.5)), "Neg")
    return op.Gelu(x) if negation and negation.inputs[0] is x else None


def _unscaled(value: Value, factor: float) -> Value | None:
    """What `value` is `factor` times."""
    pair = operands(product) if (product := made_by(value, "Mul")) else []
    for scale, other in zip(pair, reversed(pair), strict=True):
        if (array := constant_of(scale)) is not None and not array.ndim and array == np.array(factor, array.dtype):
            return other
    return None
