"""Complex numbers, which no back end has.

A complex tensor is the output of a host op that joins a real and an imaginary one. Whoever reads it goes back to those
two, so the host op is left only where the complex tensor itself is needed: as an output, or by a Fourier transform.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx_ir import Value

from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import constant_of, dtype_of, made_by, operands, shape_of
from graphkiln.ops.einsum import einsum
from graphkiln.ops.filling import zeros_like
from graphkiln.ops.matrices import transposed
from graphkiln.ops.operands import FLOAT
from graphkiln.ops.registry import LOWERINGS, Op, lowers, lowers_complex
from graphkiln.ops.shapes import transpose

COMPLEX64 = TfType("complex64")

Parts = tuple[Value, Value]

# These treat the real and the imaginary part alike, and apart.
_LINEAR = (
    "Add AddN AddV2 BatchToSpaceND BiasAdd BroadcastTo Concat ConcatV2 Cumsum DepthToSpace EnsureShape ExpandDims Fill "
    "Gather GatherNd GatherV2 Mean MirrorPad Neg Pack Pad PadV2 Reshape ResourceGather ReverseV2 Roll ScatterNd Select "
    "SelectV2 Slice SpaceToBatchND SpaceToDepth Split SplitV Squeeze StridedSlice Sub Sum Tile Transpose Unpack "
    "ZerosLike Diag DiagPart DynamicPartition DynamicStitch MatrixBandPart MatrixDiag MatrixDiagPart MatrixDiagPartV3 "
    "MatrixDiagV3 MatrixSetDiag MatrixSetDiagV3 ReverseSequence SegmentSum TensorScatterAdd TensorScatterUpdate "
    "ExtractImagePatches OneHot SegmentMean UnsortedSegmentSum"
).split()


def parts(op: Op, z: Value) -> Parts:
    if dtype_of(z).kind != "c":
        return z, zeros_like(op, z)
    if (array := constant_of(z)) is not None:
        return op.constant(array.real), op.constant(array.imag)
    if join := made_by(z, "Complex"):
        return operands(join)[0], operands(join)[1]
    if expand := made_by(z, "Expand"):  # a constant that the file holds as one element
        real, imaginary = (op.Expand(each, expand.inputs[1]) for each in parts(op, operands(expand)[0]))
    else:
        real, imaginary = op.host("ComplexParts", [z], [(np.finfo(dtype_of(z)).dtype, shape_of(z))] * 2)
    return real, imaginary


def joined(op: Op, real: Value, imaginary: Value) -> Value:
    """The parts must have the same shape."""
    return op.host("Complex", [real, imaginary], [(np.result_type(dtype_of(real), np.complex64), shape_of(real))])[0]


@lowers("Complex")
def from_parts(op: Op, real: Value, imaginary: Value, *, Tout: TfType = COMPLEX64) -> Value:
    return joined(op, op.Expand(real, op.Shape(imaginary)), op.Expand(imaginary, op.Shape(real)))


@lowers("Real", "Imag")
def one_part(op: Op, z: Value, *, Tout: TfType = FLOAT) -> Value:
    return parts(op, z)[op.node.op == "Imag"]


@lowers("ComplexAbs")
def magnitude(op: Op, z: Value, *, Tout: TfType = FLOAT) -> Value:
    """Scaled by the larger part, so that the squares neither overflow nor vanish."""
    real, imaginary = map(op.Abs, parts(op, z))
    large, small = op.Max(real, imaginary), op.Min(real, imaginary)
    ratio = op.Where(op.Equal(large, small), 1, op.Div(small, large))
    return op.Mul(large, op.Sqrt(op.Add(op.Mul(ratio, ratio), 1)))


@lowers("Angle")
def angle(op: Op, z: Value, *, Tout: TfType = FLOAT) -> Value:
    real, imaginary = parts(op, z)
    return LOWERINGS["Atan2"].function(op, imaginary, real)


@lowers("Conj")
def conjugate(op: Op, z: Value) -> Value:
    if dtype_of(z).kind != "c":
        return z
    real, imaginary = parts(op, z)
    return joined(op, real, op.Neg(imaginary))


@lowers("ConjugateTranspose")
def conjugate_transpose(op: Op, z: Value, permutation: Value) -> Value:
    if dtype_of(z).kind != "c":
        return transpose(op, z, permutation)
    return joined(op, *(transpose(op, each, permutation) for each in parts(op, conjugate(op, z))))


@lowers_complex(*_LINEAR)
def part_by_part(op: Op, *inputs: Value, **attrs: Any) -> Sequence[Value]:
    pairs = [parts(op, value) if dtype_of(value).kind == "c" else (value, value) for value in inputs]
    halves = [LOWERINGS[op.node.op].function(op, *half, **attrs) for half in zip(*pairs, strict=True)]
    real, imaginary = ([half] if isinstance(half, Value) else half for half in halves)
    return [joined(op, *pair) for pair in zip(real, imaginary, strict=True)]


@lowers_complex("Rank", "Shape", "ShapeN", "Size")
def measure(op: Op, *inputs: Value, **attrs: Any) -> Any:
    return LOWERINGS[op.node.op].function(op, *(parts(op, z)[0] for z in inputs), **attrs)


@lowers_complex("Cast")
def cast(op: Op, z: Value, *, DstT: TfType, Truncate: bool = False) -> Value:
    real, imaginary = parts(op, z)
    if DstT.numpy.kind != "c":
        return op.cast(real, DstT.numpy)
    return joined(op, *(op.cast(each, np.finfo(DstT.numpy).dtype) for each in (real, imaginary)))


@lowers_complex("OnesLike")
def ones_like(op: Op, z: Value) -> Value:
    zeros = zeros_like(op, parts(op, z)[0])
    return joined(op, op.Add(zeros, 1), zeros)


@lowers_complex("Equal", "NotEqual")
def compare(op: Op, *pair: Value, **attrs: Any) -> Value:
    halves = zip(*(parts(op, z) for z in pair), strict=True)
    tests = [LOWERINGS[op.node.op].function(op, *half, **attrs) for half in halves]
    return op.And(*tests) if op.node.op == "Equal" else op.Or(*tests)


def _product(op: Op, times: Callable[..., Value], first: Parts, second: Parts) -> Parts:
    (ac, ad), (bc, bd) = ([times(left, right) for right in second] for left in first)
    return op.Sub(ac, bd), op.Add(ad, bc)


@lowers_complex("Mul", "Square")
def multiply(op: Op, z: Value, w: Value | None = None) -> Value:
    return joined(op, *_product(op, op.Mul, parts(op, z), parts(op, w or z)))


@lowers_complex("Div", "RealDiv")
def divide(op: Op, z: Value, w: Value) -> Value:
    size = magnitude(op, w)
    real, imaginary = (op.Div(each, size) for each in parts(op, w))
    return joined(op, *(op.Div(each, size) for each in _product(op, op.Mul, parts(op, z), (real, op.Neg(imaginary)))))


@lowers_complex("DivNoNan")
def divide_or_zero(op: Op, z: Value, w: Value) -> Value:
    by_zero = op.Equal(magnitude(op, w), 0)
    return joined(op, *(op.Where(by_zero, 0, each) for each in parts(op, divide(op, z, w))))


@lowers_complex("Inv", "Reciprocal")
def reciprocal(op: Op, z: Value) -> Value:
    return divide(op, op.constant(1, dtype_of(z)), z)


@lowers_complex("Sign")
def sign(op: Op, z: Value) -> Value:
    return divide_or_zero(op, z, magnitude(op, z))


@lowers_complex("Exp")
def exponential(op: Op, z: Value) -> Value:
    real, imaginary = parts(op, z)
    return joined(op, op.Mul(op.Exp(real), op.Cos(imaginary)), op.Mul(op.Exp(real), op.Sin(imaginary)))


@lowers_complex(
    *"Acos Acosh Asin Asinh Atan Atanh Cos Cosh Expm1 Log Log1p Pow Rsqrt Sigmoid Sin Sinh Sqrt Tan Tanh".split()
)
def on_the_host(op: Op, *inputs: Value) -> Value:
    shape = shape_of(op.Add(parts(op, inputs[0])[0], parts(op, inputs[-1])[0]))
    return op.host("ComplexFunction", inputs, [(dtype_of(inputs[0]), shape)], name=op.node.op)[0]


@lowers_complex("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "MatMul")
def matmul(op: Op, a: Value, b: Value, **attrs: Any) -> Value:
    def operand(z: Value, adjoint: str, flipped: str) -> Parts:
        real, imaginary = parts(op, conjugate(op, z) if attrs.get(adjoint) else z)
        flips = attrs.get(adjoint) or attrs.get(flipped)
        return (transposed(op, real), transposed(op, imaginary)) if flips else (real, imaginary)

    return joined(op, *_product(op, op.MatMul, operand(a, "adj_x", "transpose_a"), operand(b, "adj_y", "transpose_b")))


@lowers_complex("Einsum")
def contract(op: Op, *inputs: Value, equation: str) -> Any:
    if len(inputs) != 2:
        return part_by_part(op, *inputs, equation=equation)
    return joined(op, *_product(op, partial(einsum, op, equation=equation), parts(op, inputs[0]), parts(op, inputs[1])))
