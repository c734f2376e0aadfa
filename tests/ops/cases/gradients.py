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


def unpooled(x):
    window = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}
    pooled = raw.MaxPool(input=x, **window)
    results = [raw.MaxPoolGrad(orig_input=x, orig_output=pooled, grad=pooled + 1, **window)]
    for options in (window, window | {"include_batch_in_index": True}):
        places = raw.MaxPoolWithArgmax(input=x, **options).argmax
        results.append(raw.MaxPoolGradWithArgmax(input=x, grad=pooled, argmax=places, **options))
    return results


def through_batch_norms(x):
    given = {"x": x, "y_backprop": x * x, "scale": floats(2), "is_training": False}
    given |= {"reserve_space_1": floats(2, seed=1), "reserve_space_2": floats(2, low=0.5)}
    newest = raw.FusedBatchNormGradV3(**given, reserve_space_3=floats(0))
    return [each[:3] for each in (raw.FusedBatchNormGrad(**given), raw.FusedBatchNormGradV2(**given), newest)]


case("unpooling", unpooled, floats(2, 5, 4, 2))
case("batch-norm-gradients", through_batch_norms, floats(2, 3, 4, 2))
