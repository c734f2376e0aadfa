"""Pools, normalisations, patches, and blocks of pixels."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import test_util

from tests.ops.cases.convolutions import layout_case
from tests.ops.cases.networks import picture_case
from tests.ops.table import case, floats, ints

raw = tf.raw_ops

for padding in ("SAME", "VALID"):
    case(
        f"pools-{padding}",
        lambda x, padding=padding: [
            raw.MaxPoolV2(input=x[0], ksize=[1, 3, 2, 1], strides=[1, 2, 3, 1], padding=padding),
            tf.nn.max_pool3d(x, [2, 3, 2], [1, 2, 3], padding),
            tf.nn.avg_pool3d(x, [2, 3, 2], [1, 2, 3], padding),
            tf.nn.avg_pool1d(x[0, 0], 3, 2, padding),
            tf.nn.pool(x[0], [2, 2], "MAX", None, "VALID", None, [2, 3]),
        ],
        floats(2, 3, 5, 7, 4),
    )
    case(
        f"pool-with-argmax-{padding}",
        lambda x, padding=padding: [
            tf.nn.max_pool_with_argmax(x, [3, 2], [2, 3], padding, include_batch_in_index=batch)
            for batch in (False, True)
        ],
        ints(2, 5, 7, 3, low=-3, high=1, dtype=np.float32),  # with many ties
    )
    case(
        f"patches-{padding}",
        lambda x, padding=padding: [
            tf.image.extract_patches(x[0], [1, 2, 3, 1], [1, 2, 1, 1], [1, 1, 2, 1], padding),
            tf.image.extract_patches(tf.cast(x[0], tf.int64), [1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], padding),
            tf.extract_volume_patches(x, [1, 2, 1, 3, 1], [1, 1, 2, 3, 1], padding),
        ],
        floats(2, 3, 5, 7, 2),
    )
case("pool-channels", lambda x: tf.nn.max_pool(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"), floats(2, 3, 4, 6))
case(
    "pools-of-other-types",
    lambda x, big: [
        *(tf.nn.max_pool2d(tf.cast(x, dtype), 2, 3, "SAME") for dtype in (tf.int8, tf.int32, tf.half, tf.double)),
        *(tf.nn.avg_pool2d(tf.cast(x, dtype), 3, 2, "SAME") for dtype in (tf.half, tf.double)),
        tf.nn.max_pool2d(big, 3, 2, "SAME"),
    ],
    *(ints(2, 4, 5, 2), ints(1, 4, 5, 2, dtype=np.int64) - 2**60),
)
layout_case(
    "pool-NCDHW", lambda x, first: tf.nn.avg_pool3d(x, 2, 2, "SAME", "NCDHW" if first else "NDHWC"), 1, 3, 4, 5, 2
)

STATISTICS = {
    "scale": floats(3),
    "offset": floats(3, seed=1),
    "mean": floats(3, seed=2),
    "variance": floats(3, low=0.5),
}
picture_case(
    "batch-norm-statistics",
    lambda x: [
        raw.FusedBatchNormV3(x=x, **STATISTICS)[:5],
        raw.FusedBatchNormV3(x=x, exponential_avg_factor=0.25, **STATISTICS)[:5],
        raw.FusedBatchNormV3(x=x, is_training=False, **STATISTICS)[:3],
        raw.FusedBatchNormV2(x=tf.cast(x, tf.half), is_training=False, **STATISTICS)[0],
        raw.FusedBatchNormV3(x=x[:, None], data_format="NDHWC", **STATISTICS)[:3],
        raw.FusedBatchNorm(x=x[:, :3], data_format="NCHW", **STATISTICS)[:3],
        raw.BiasAddV1(value=x, bias=floats(3)),
    ],
    *(2, 4, 5, 3),
)


def oldest_batch_norms(x):
    test_util.set_producer_version(x.graph, 8)
    gamma, beta, m, v = STATISTICS.values()
    return [
        raw.BatchNormWithGlobalNormalization(
            t=x, m=m, v=v, beta=beta, gamma=gamma, variance_epsilon=0.01, scale_after_normalization=scales
        )
        for scales in (False, True)
    ]


picture_case("batch-norm-oldest", oldest_batch_norms, 2, 4, 5, 3)
case(
    "local-response",
    lambda x: [tf.nn.lrn(x), tf.nn.lrn(x, 2, 2.0, 1e-2, 0.75), tf.nn.lrn(x * np.float32([1e5, *[1] * 6]), 1, 1e-3)],
    floats(2, 3, 4, 7),
)

layout_case(
    "depth-and-space",
    lambda x, first: tf.nn.depth_to_space(tf.nn.space_to_depth(x, 3, form := "NCHW" if first else "NHWC"), 2, form),
    *(2, 3, 6, 4),
)
case(
    "batch-and-space",
    lambda x, margins: [
        tf.space_to_batch(x, [2, 3], [[1, 0], [0, 2]]),
        tf.space_to_batch(x, [2], [[0, 1]]),
        tf.space_to_batch(x, [2, 3], margins),
        tf.batch_to_space(x, [2, 3], [[1, 2], [0, 5]]),
        tf.batch_to_space(x, [3, 1], margins),
        raw.SpaceToBatch(input=x, paddings=[[0, 1], [1, 1]], block_size=2),
        raw.BatchToSpace(input=x[:4], crops=[[0, 1], [1, 1]], block_size=2),
        tf.nn.depth_to_space(tf.concat([x, -x], 3), 2),
        tf.nn.space_to_depth(tf.cast(x[:1, :2], tf.int64) + 2**60, 2),
    ],
    *(ints(6, 3, 4, 2), np.int32([[2, 1], [1, 1]])),
)
