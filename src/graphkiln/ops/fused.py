"""Layers that TensorFlow's graph optimisers have merged. They are taken apart, and each back end fuses its own way."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir.values import dtype_of
from graphkiln.ops.convolutions import conv2d, depthwise_conv2d
from graphkiln.ops.joining import mirror_pad
from graphkiln.ops.matrices import matmul
from graphkiln.ops.normalization import bias_add, fused_batch_norm
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.resizing import resize_bilinear
from graphkiln.ops.windows import Padding


def _gelu(op: Op, x: Value, step: Value) -> Value:
    return op.Mul(op.Mul(x, 0.5), op.Add(step, 1))


_ACTIVATIONS: dict[str, Callable[[Op, Value], Value]] = {
    "Elu": lambda op, x: op.Elu(x),
    "GeluApproximate": lambda op, x: _gelu(
        op, x, op.Tanh(op.Mul(op.Add(x, op.Mul(op.Mul(op.Mul(x, x), x), 0.044715)), math.sqrt(2 / math.pi)))
    ),
    "GeluExact": lambda op, x: _gelu(op, x, op.Erf(op.Mul(x, math.sqrt(0.5)))),
    "Relu": lambda op, x: op.Relu(x),
    "Relu6": lambda op, x: op.Clip(x, 0, 6),
    "Sigmoid": lambda op, x: op.Sigmoid(x),
    "Tanh": lambda op, x: op.Tanh(x),
}
_OPERANDS = {"Add": 1, "BiasAdd": 1, "FusedBatchNorm": 4, "LeakyRelu": 0} | dict.fromkeys(_ACTIVATIONS, 0)


@lowers("_FusedConv2D", "_FusedDepthwiseConv2dNative")
def fused_conv2d(
    op: Op,
    x: Value,
    kernel: Value,
    *args: Value,
    strides: tuple[int, ...],
    padding: Padding,
    explicit_paddings: tuple[int, ...] = (),
    dilations: tuple[int, ...] = (1, 1, 1, 1),
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    filter_format: Literal["HWIO"] = "HWIO",
    num_host_args: Literal[0] = 0,
    fused_ops: tuple[str, ...] = (),
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
) -> Value:
    convolve = conv2d if op.node.op == "_FusedConv2D" else depthwise_conv2d
    x = convolve(
        op,
        x,
        kernel,
        strides=strides,
        padding=padding,
        explicit_paddings=explicit_paddings,
        dilations=dilations,
        data_format=data_format,
    )
    return _finish(op, x, args, fused_ops, epsilon, leakyrelu_alpha, data_format)


@lowers("_FusedMatMul")
def fused_matmul(
    op: Op,
    a: Value,
    b: Value,
    *args: Value,
    transpose_a: bool = False,
    transpose_b: bool = False,
    fused_ops: tuple[str, ...] = (),
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
) -> Value:
    product = matmul(op, a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    return _finish(op, product, args, fused_ops, epsilon, leakyrelu_alpha, "NHWC")


def _finish(
    op: Op,
    x: Value,
    args: Sequence[Value],
    steps: Sequence[str],
    epsilon: float,
    alpha: float,
    data_format: Literal["NHWC", "NCHW"],
) -> Value:
    if unknown := [step for step in steps if step not in _OPERANDS]:
        raise UnsupportedError(f"a fused {unknown[0]!r} is not supported")
    if sum(_OPERANDS[step] for step in steps) != len(args):
        raise ModelError(f"its fused ops {list(steps)} do not take {len(args)} more inputs")
    rest = iter(args)
    for step in steps:
        taken = [next(rest) for _ in range(_OPERANDS[step])]
        if step == "Add":
            x = op.Add(x, *taken)
        elif step == "BiasAdd":
            x = bias_add(op, x, *taken, data_format=data_format)
        elif step == "FusedBatchNorm":
            x = fused_batch_norm(op, x, *taken, epsilon=epsilon, data_format=data_format, is_training=False)[0]
        else:
            x = op.LeakyRelu(x, alpha=alpha) if step == "LeakyRelu" else _ACTIVATIONS[step](op, x)
    return x


@lowers("FusedPadConv2D")
def pad_and_convolve(
    op: Op,
    x: Value,
    paddings: Value,
    kernel: Value,
    *,
    mode: Literal["REFLECT", "SYMMETRIC"],
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
) -> Value:
    return conv2d(op, mirror_pad(op, x, paddings, mode=mode), kernel, strides=strides, padding=padding)


@lowers("FusedResizeAndPadConv2D")
def resize_pad_and_convolve(
    op: Op,
    x: Value,
    size: Value,
    paddings: Value,
    kernel: Value,
    *,
    mode: Literal["REFLECT", "SYMMETRIC"],
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
    resize_align_corners: bool = False,
) -> Value:
    resized = op.cast(resize_bilinear(op, x, size, align_corners=resize_align_corners), dtype_of(x))
    return pad_and_convolve(op, resized, paddings, kernel, mode=mode, strides=strides, padding=padding)
