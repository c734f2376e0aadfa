"""The layers of convolutional networks, alone and in the arrangements that rewrites and kernels fuse."""

import itertools

import numpy as np
import tensorflow as tf

from tests.ops.table import case, floats


def conv(x, size, filters, stride=1, padding="SAME", channels=None, seed=0, **options):
    size = (size, size) if isinstance(size, int) else size
    kernel = floats(*size, channels or x.shape[-1], filters, low=-0.5, high=0.5, seed=seed)
    return tf.nn.conv2d(x, kernel, stride, padding, **options)


def batch_norm(x, seed=0, **options):
    scale, offset, mean = (floats(x.shape[-1], seed=seed + index) for index in range(3))
    variance = floats(x.shape[-1], low=0.5, seed=seed)
    return tf.compat.v1.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False, **options)[0]


def picture_case(name, function, *shape, **options):
    """Only the number of channels is fixed."""
    case(name, function, floats(*shape), free=[[None] * (len(shape) - 1) + [shape[-1]]], **options)


def through_channels_first(function):
    return lambda x: tf.transpose(function(tf.transpose(x, [0, 3, 1, 2])), [0, 2, 3, 1])


for size, stride, padding in itertools.product([1, 2, 3, (1, 7)], [1, 2, 3], ["SAME", "VALID"]):
    picture_case(
        f"conv-{size}-stride{stride}-{padding}", lambda x, a=(size, 5, stride, padding): conv(x, *a), 2, 7, 8, 3
    )
for stride in (1, 2):
    picture_case(f"conv-dilated-stride{stride}", lambda x, s=stride: conv(x, 3, 4, s, dilations=[2, 3]), 1, 7, 8, 3)
picture_case("conv-explicit", lambda x: conv(x, 3, 4, 2, [[0, 0], [1, 2], [0, 3], [0, 0]]), 2, 6, 5, 3)
picture_case("conv-grouped", lambda x: conv(x, 3, 6, channels=2), 2, 5, 5, 4)
picture_case("conv-wide", lambda x: conv(x, 3, 72), 1, 5, 4, 48)
picture_case(
    "conv-NCHW",
    through_channels_first(lambda x: conv(x, 3, 4, [1, 1, 2, 1], channels=3, data_format="NCHW")),
    *(2, 6, 5, 3),
    reference=lambda x: conv(x, 3, 4, [1, 2, 1, 1]),
)
case(
    "conv-kernel-as-input",
    lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"),
    floats(1, 4, 5, 3),
    floats(2, 3, 3, 4),
    free=False,
)
for multiplier, stride, padding in itertools.product([1, 2], [1, 2], ["SAME", "VALID"]):
    picture_case(
        f"depthwise-x{multiplier}-stride{stride}-{padding}",
        lambda x, m=multiplier, s=stride, p=padding: tf.nn.depthwise_conv2d(x, floats(3, 3, 5, m), [1, s, s, 1], p),
        *(2, 7, 6, 5),
    )

for pool, (size, stride), padding in itertools.product(
    [tf.nn.max_pool2d, tf.nn.avg_pool2d], [(3, 1), (3, 2), (2, 2), (2, 3), ((1, 4), (2, 1))], ["SAME", "VALID"]
):
    picture_case(
        f"{pool.__name__}-{size}-stride{stride}-{padding}",
        lambda x, f=pool, a=(size, stride, padding): f(x, *a),
        2,
        7,
        9,
        3,
    )
picture_case("max_pool-explicit", lambda x: tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 2], [2, 0], [0, 0]]), 2, 6, 5, 3)

picture_case("batch_norm", batch_norm, 2, 3, 4, 5)
for op in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
    picture_case(
        f"{op}-training",
        lambda x, op=op: getattr(tf.raw_ops, op)(x=x, scale=floats(5), offset=floats(5, seed=1), mean=[], variance=[])[
            0
        ],
        *(2, 3, 4, 5),
    )
picture_case("bias", lambda x: tf.nn.bias_add(x, floats(5)), 2, 3, 4, 5)
case("bias-NCHW", lambda x: tf.nn.bias_add(x, floats(3), "NCHW"), floats(2, 3, 4, 5))

picture_case("conv-bias-norm-relu", lambda x: tf.nn.relu(batch_norm(conv(x, 3, 8) + floats(8))), 2, 5, 6, 3)
picture_case("conv-scaled-by-position", lambda x: conv(x, 3, 4) * floats(6, 1), 2, 5, 6, 3)
picture_case("conv-scaled-by-infinity", lambda x: conv(x, 3, 2) * np.float32([np.inf, 1]), 1, 3, 3, 3)
picture_case("conv-subtracted-from-constant", lambda x: floats(4) - conv(x, 3, 4), 2, 5, 6, 3)
picture_case("pad-conv", lambda x: conv(tf.pad(x, [[0, 0], [1, 2], [3, 0], [0, 0]]), 3, 4, 2, "VALID"), 2, 5, 6, 3)
picture_case(
    "pad-with-ones-conv",
    lambda x: conv(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], constant_values=1), 3, 4),
    1,
    4,
    4,
    3,
)
picture_case(
    "pad-channels-conv", lambda x: conv(tf.pad(conv(x, 1, 3), [[0, 0], [0, 0], [0, 0], [1, 2]]), 3, 4), 1, 4, 4, 3
)
picture_case("residual", lambda x: tf.nn.relu(conv(tf.nn.relu(y := conv(x, 3, 16)), 3, 16) + y), 2, 5, 6, 3)
picture_case(
    "pre-activation",
    lambda x: conv(tf.nn.relu(batch_norm(y := conv(x, 3, 16) + conv(x, 1, 16))), 3, 16, seed=1) + y,
    *(2, 5, 6, 3),
)
picture_case(
    "squeeze-excite",
    lambda x: (y := conv(x, 3, 8)) * tf.sigmoid(conv(tf.reduce_mean(y, [1, 2], keepdims=True), 1, 8)),
    *(3, 5, 6, 3),
)
picture_case(
    "classifier-head",
    lambda x: tf.nn.softmax(
        (tf.reduce_mean(tf.nn.relu6(conv(x, 3, 8)), [1, 2]) @ floats(8, 5) + floats(5)) * floats(5, seed=1)
    ),
    *(3, 5, 6, 3),
)
case(
    "flatten-dense",
    lambda x: tf.reshape(conv(x, 3, 4), [-1, 120]) @ floats(120, 7),
    floats(3, 5, 6, 3),
    free=[[None, 5, 6, 3]],
)


def inception_block(x):
    def unit(x, size, filters, seed):
        return tf.nn.relu(batch_norm(conv(x, size, filters, seed=seed), seed))

    x = unit(x, 3, 16, 0)
    deep = unit(x, 1, 16, 2)
    forked = tf.concat([unit(deep, (1, 3), 8, 3), unit(deep, (3, 1), 8, 4)], 3)
    pooled = unit(tf.nn.avg_pool2d(x, 3, 1, "SAME"), 1, 8, 5)
    joined = tf.concat([unit(x, 1, 24, 1), forked, pooled], 3)
    return tf.concat([tf.nn.max_pool2d(joined, 3, 2, "SAME"), conv(joined, 3, 8, 2)], -1)


picture_case("inception-block", inception_block, 2, 5, 6, 3)
