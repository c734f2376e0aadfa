"""Convolutions beyond the plain two-dimensional one."""

import itertools

import numpy as np
import tensorflow as tf

from tests.ops.cases.networks import conv, picture_case
from tests.ops.table import case, floats


def transposed(x, size, stride, padding, extra=(0, 0), **options):
    """`extra` picks among the sizes that a convolution would shrink to those of `x`."""
    batch, height, width = (tf.shape(x)[axis] for axis in range(3))
    smallest = 1 if padding == "SAME" else size
    sizes = [(each - 1) * stride + smallest + more for each, more in zip((height, width), extra, strict=True)]
    kernel = floats(size, size, 2, x.shape[-1])
    return tf.nn.conv2d_transpose(x, kernel, [batch, *sizes, 2], stride, padding, **options)


ONE_HOT = np.eye(1, 12, 5, dtype=np.float32).reshape(1, 3, 4, 1)
for size, padding in itertools.product([1, 3, 4], ["SAME", "VALID"]):
    case(
        f"transposed-{size}-{padding}",
        lambda hot, x, size=size, padding=padding: [
            [transposed(hot, size, 2, padding, extra) for extra in [(0, 1), (1, 0)]],
            [transposed(x, size, stride, padding, (0, stride - 1)) for stride in (1, 3)],
        ],
        *(ONE_HOT, floats(2, 3, 2, 3)),
        free=[[None, None, None, 1], [None, None, None, 3]],
    )


def u_net(x):
    skip = tf.nn.relu(conv(x, 3, 4))
    low = conv(tf.nn.max_pool2d(skip, 2, 2, "VALID"), 3, 8)
    shape = tf.shape(low)
    up = tf.nn.conv2d_transpose(low, floats(3, 3, 4, 8), [shape[0], shape[1] * 2, shape[2] * 2, 4], 2) + floats(4)
    repeated = tf.image.resize(low, shape[1:3] * 2, "nearest")
    return conv(tf.concat([tf.nn.relu(up), skip, repeated], -1), 1, 2)


picture_case("u-net", u_net, 2, 6, 8, 3)
