"""The gradient ops that inference graphs hold."""

import numpy as np
import tensorflow as tf

from tests.ops.table import case, floats

raw = tf.raw_ops
X, GRADIENT = np.float32([-7, -1, -0.3, 0, 0.4, 6, 7]), floats(7)

case(
    "activation-gradients",
    lambda x, g: [
        [
            getattr(raw, f"{name}Grad")(gradients=g, features=x)
            for name in "LeakyRelu Relu Relu6 Softplus Softsign".split()
        ],
        [getattr(raw, f"{name}Grad")(gradients=g, outputs=x) for name in ("Elu", "Selu")],
        [getattr(raw, f"{name}Grad")(y=x, dy=g) for name in "Inv Reciprocal Rsqrt Sigmoid Sqrt Tanh".split()],
    ],
    *(X, GRADIENT),
)


def saliency(x, bias, row):
    joined = tf.concat([tf.nn.bias_add(x, bias), x * row], 1)
    return tf.gradients(tf.tanh(joined), [x, bias, row])


case("saliency", saliency, floats(2, 3), floats(3), floats(1, 3))
case(
    "shape-gradients",
    lambda x, first, second: [
        raw.BiasAddGrad(out_backprop=x, data_format="NCHW"),
        raw.BroadcastGradientArgs(s0=first, s1=second[1:]),
        raw.ConcatOffset(concat_dim=-2, shape=[first, second, first]),
    ],
    *(floats(2, 3, 2, 1), np.int32([2, 1, 3]), np.int32([2, 4, 3])),
)
