"""Elementwise maths, comparisons and activations."""

import numpy as np
import tensorflow as tf

from tests.ops.table import bools, case, floats, ints

raw = tf.raw_ops
EDGES = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 7, np.inf, -np.inf, np.nan])


def each(names, *parameters, **attrs):
    """All these ops on the same operands."""
    return lambda *inputs: [
        getattr(raw, name)(**dict(zip(parameters, inputs, strict=True)), **attrs) for name in names.split()
    ]


ROUNDING = each("Abs Neg Sign Ceil Floor Rint Round Square Reciprocal Inv IsNan IsInf IsFinite", "x")
case("signs-and-rounding", ROUNDING, EDGES)
case("transcendental", each("Cos Erf Exp Log Sin Sqrt Rsqrt Tanh Sigmoid", "x"), EDGES)
case("activations", each("Elu Relu Relu6 Selu Softplus Softsign LeakyRelu", "features"), EDGES)
case("softmax", each("Softmax LogSoftmax", "logits"), floats(2, 3, 5, low=-30, high=30))

BINARY = "Add AddV2 Sub Mul Maximum Minimum SquaredDifference Div FloorDiv TruncateDiv FloorMod"
COMPARISONS = "Equal NotEqual Less LessEqual Greater GreaterEqual"
case("binary-edges", each(f"{BINARY} RealDiv Mod TruncateMod Pow {COMPARISONS}", "x", "y"), EDGES[:, None], EDGES)
case("binary-without-nan", each("DivNoNan MulNoNan Xdivy", "x", "y"), EDGES[:, None], EDGES)
case("binary-int32", each(f"{BINARY} Mod TruncateMod {COMPARISONS}", "x", "y"), ints(7, 1), np.int32([-4, -1, 1, 3]))
case("approximately-equal", each("ApproximateEqual", "x", "y", tolerance=0.5), EDGES, np.roll(EDGES, 1))
case("add-n", lambda *inputs: tf.add_n(inputs), floats(2, 3), floats(2, 3, seed=1), floats(2, 3, seed=2))
case("clip", each("ClipByValue", "t", "clip_value_min", "clip_value_max"), EDGES, np.float32(-1), np.float32(2))
case("logic", lambda x, y: (x & y, x | y, ~x, x == y), bools(4, 1), bools(5))
case(
    "select",
    lambda rows, mask, x, y: (tf.compat.v1.where(rows, x, y), tf.compat.v1.where(mask, x, y), tf.where(mask[0], x, y)),
    *(bools(3), bools(3, 3), floats(3, 3), floats(3, 3, seed=1)),
)
case("cast", lambda x: [tf.cast(x, to) for to in ("int32", "int64", "int8", "bool", "half", "double")], floats(9))

INVERSES = "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan"
case("trigonometry", each(INVERSES, "x"), EDGES)
# Ratios, since the tolerance is relative to the largest element and these are about the smallest.
case(
    "digits-near-zero",
    lambda x, far: [
        raw.Expm1(x=x) / x,
        raw.Log1p(x=x) / x,
        tf.math.log(raw.Erfc(x=far)),
        tf.math.log(tf.sigmoid(-5 * far)),
    ],
    *(np.float32([1e-30, -1e-9, 3e-6, 1e-3, -0.5, 3]), np.float32([-1, 0.1, 2, 5, 9])),
)
case("exponential-edges", each("Expm1 Log1p Erfc", "x"), EDGES)
case("two-argument-functions", each("Atan2 Xlogy Xlog1py", "x", "y"), EDGES[:, None], EDGES)
case("gelu", lambda x: [tf.nn.gelu(x), tf.nn.gelu(x, approximate=True), tf.nn.silu(x)], floats(2, 9, low=-6, high=6))
case(
    "special-functions",
    lambda x, p: [each("Digamma Lgamma", "x")(x), each("Erfinv Ndtri", "x")(p), tf.math.nextafter(x, 1.0) - x],
    *(np.float32([-2.5, -1, -0.3, 0.01, 1, 2.5, 40]), np.float32([0, 0.01, 0.3, 0.5, 0.9, 1, 1.5, -2])),
)
case(
    "doubles",
    lambda x: [
        each(f"{INVERSES} Cos Erf Erfc Exp Expm1 Log Log1p Rsqrt Sigmoid Sin Tanh Round Sign", "x")(x),
        each("Elu LeakyRelu Relu Relu6 Selu Softplus Softsign", "features")(x),
        each("Softmax LogSoftmax", "logits")(x),
        each("Atan2 FloorDiv FloorMod Maximum Pow", "x", "y")(x, x[::-1]),
    ],
    floats(7, dtype=np.float64),
)
for dtype in (np.float16, tf.bfloat16.as_numpy_dtype):
    case(
        f"arithmetic-{np.dtype(dtype).name}",
        lambda x, y: [
            each("Abs Ceil Erf Exp IsNan Log Neg Reciprocal Rsqrt Sigmoid Sign Sin Sqrt Square Tanh", "x")(x),
            each("Elu LeakyRelu Relu Relu6 Softplus", "features")(x),
            each("AddV2 Equal FloorDiv Less Maximum Mul Pow RealDiv Sub", "x", "y")(x, y),
            *(tf.nn.softmax(x), tf.where(x > y, x, y)),
        ],
        *(floats(7, dtype=dtype), floats(7, dtype=dtype, seed=1)),
    )


def extremes(dtype):
    """Both ends of a type's range, and small numbers of each sign that it has."""
    limits = np.iinfo(dtype)
    return np.array([limits.min + 1, limits.max, limits.max // 3, 0, 1, 7, max(-5, limits.min)], dtype)


BITWISE = "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift"
for dtype in (np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64):
    case(
        f"integers-{dtype.__name__}",
        lambda x, y: [
            each(f"AddV2 Equal FloorDiv FloorMod Less Maximum Minimum Mul Sub TruncateDiv {BITWISE}", "x", "y")(x, y),
            each("Invert PopulationCount" + ("" if x.dtype.is_unsigned else " Abs Neg Sign"), "x")(x),
        ],
        *(extremes(dtype)[:, None], extremes(dtype)[extremes(dtype) != 0]),
    )
case(
    "integer-powers",
    lambda x, y: [raw.Pow(x=x, y=y), x**2, tf.nn.relu(x), tf.nn.relu6(x), tf.clip_by_value(x, -2, 2**40), tf.round(x)],
    *(np.int64([3, -3, 0, 2**41]), np.int64([39, 5, 0, 1])),
)
case(
    "casts-between-types",
    lambda wide, truths, x: [
        [tf.cast(wide, to) for to in ("int8", "uint16", "int32", "uint64", "bool", "float32", "double")],
        [tf.cast(truths, to) for to in ("uint8", "int64", "half", "bfloat16")],
        [tf.cast(x, to) for to in ("uint8", "bfloat16")],
    ],
    *(extremes(np.int64), bools(5), np.float32([0, 0.99, 1.5, 254.7])),
)
# TensorFlow converts whole vectors in this way. What it does with the elements that are left over is undefined.
case(
    "casts-that-saturate",
    lambda x: [tf.cast(x, to) for to in ("uint8", "int8", "uint16", "int16")],
    np.tile(np.float32([-1.5, -200, 255.9, 256.5, 70000, -70000, 0.5, 7]), 8),
)
case("bessel", each("BesselI0 BesselI0e", "x"), np.float64([0, -0.3, 2, 9]))
case("bessel-far-out", each("BesselI0e", "x"), np.float64([699, -701, 1e6]))
case(
    "bitcast",
    lambda x: [
        tf.bitcast(x, "int32"),
        tf.bitcast(x, "uint8"),
        tf.bitcast(x, "int64"),
        tf.bitcast(tf.cast(x, "int32"), "uint32"),
    ],
    floats(3, 2),
    free=[[None, 2]],
)
case("accumulate", lambda x: raw.AccumulateNV2(inputs=[x, x, -3 * x], shape=[3]), floats(3))
case("clashing-shapes-are-unequal", lambda x: [x == x[:2], x != x[:2]], floats(3), free=False)
