"""Elementwise maths, comparisons and activations."""

import numpy as np
import tensorflow as tf

from tests.ops.table import bools, case, floats, ints

EDGES = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 7, np.inf, -np.inf, np.nan])


def each(names, *parameters, **attrs):
    """All these ops on the same operands."""
    return lambda *inputs: [
        getattr(tf.raw_ops, name)(**dict(zip(parameters, inputs, strict=True)), **attrs) for name in names.split()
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
case(
    "activation-gradients",
    lambda x, g: [tf.raw_ops.ReluGrad(gradients=g, features=x), tf.raw_ops.SigmoidGrad(y=x, dy=g)],
    *(EDGES, floats(len(EDGES))),
)
