"""Activations, and the gradients that saliency maps and the like leave in inference graphs."""

from onnx_ir import Value

from graphkiln.ir.values import dtype_of
from graphkiln.ops.registry import Op, lowers


@lowers("Elu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign")
def same_name(op: Op, x: Value) -> Value:
    return op.emit(op.node.op, [x])[0]


@lowers("Relu6")
def relu6(op: Op, x: Value) -> Value:
    return op.Clip(x, 0, 6)


@lowers("LeakyRelu")
def leaky_relu(op: Op, x: Value, *, alpha: float = 0.2) -> Value:
    return op.LeakyRelu(x, alpha=alpha)


@lowers("Softmax", "LogSoftmax")
def softmax(op: Op, x: Value) -> Value:
    return op.emit(op.node.op, [x], {"axis": -1})[0]


@lowers("ReluGrad")
def relu_gradient(op: Op, gradient: Value, x: Value) -> Value:
    return op.Mul(gradient, op.cast(op.Greater(x, 0), dtype_of(x)))


@lowers("SigmoidGrad")
def sigmoid_gradient(op: Op, y: Value, gradient: Value) -> Value:
    return op.Mul(op.Mul(gradient, y), op.Sub(1, y))
