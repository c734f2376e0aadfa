"""Reductions, scans, sorting, counting and segments."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import test_util

from tests.ops.table import bools, case, floats, ints

raw = tf.raw_ops
ARITHMETIC = (tf.reduce_sum, tf.reduce_mean, tf.reduce_prod, tf.reduce_max, tf.reduce_min)


def along_many_axes(*reductions):
    return lambda x: [[f(x), f(x, -1), f(x, [0, 2], keepdims=True), f(x, [])] for f in reductions]


case("reductions", along_many_axes(*ARITHMETIC), floats(3, 4, 5))
case("all-and-any", along_many_axes(tf.reduce_all, tf.reduce_any), bools(2, 4, 2))
case("arg-extremes", lambda x: [tf.argmax(x, -1), tf.argmin(x, 0, "int32")], floats(3, 4, 5).round())
case(
    "reductions-by-operand",
    lambda x, axes: [tf.reduce_sum(x, axes), tf.reduce_max(x, axes, keepdims=True), tf.reduce_mean(x, axes[0])],
    *(floats(2, 3, 4), np.int32([-1, 0])),
)
case(
    "reductions-of-nothing",
    lambda x, n: [[f(each, axis) for f in ARITHMETIC] for each, axis in [(x, 0), (x, -1), (n, 0)]],
    *(floats(0, 2), ints(0, 2)),
)
case(
    "reductions-with-nan",
    lambda x: [[f(x, 1) for f in ARITHMETIC], tf.argmax(x, 1), tf.argmin(x, 1)],
    np.float32([[1, np.nan, 3], [np.inf, -np.inf, 0], [-np.inf] * 3, [2, 1, np.nan]]),
)
for dtype, scale in [(np.uint8, 1), (np.int32, 2**20), (np.int64, 2**55 + 1), (np.float16, 1), (np.float64, 1)]:
    case(
        f"reductions-{dtype.__name__}",
        lambda x: [[f(x, -1) for f in ARITHMETIC], tf.reduce_prod(x, -2, True), tf.argmax(x, 1), tf.cumsum(x, 1)],
        ints(2, 3, dtype=dtype) * dtype(scale),
    )
case(
    "norms",
    lambda x, n: [raw.EuclideanNorm(input=x, axis=[1]), raw.EuclideanNorm(input=n, axis=[0]), tf.nn.l2_loss(x)],
    *(floats(2, 5), ints(4, 2)),
)
case(
    "running-totals",
    lambda x: [
        f(x, axis, exclusive, reverse)
        for f in (tf.cumsum, tf.math.cumprod, tf.math.cumulative_logsumexp)
        for axis, exclusive, reverse in [(0, False, False), (-1, True, False), (1, False, True), (0, True, True)]
    ],
    floats(3, 4),
)

TIES = ints(3, 7, low=0, high=4, dtype=np.float32)
case(
    "top-k",
    lambda x, k: [
        *(tf.math.top_k(x, 3), tf.math.top_k(x, k), tf.math.top_k(x, 0), tf.math.top_k(x[:0], 2)),
        tf.math.top_k(tf.cast(x, "int64"), 2, index_type="int64"),
        tf.math.top_k(tf.cast(x, "uint8"), 2),
        *(tf.sort(x, 0), tf.argsort(x, direction="DESCENDING")),
        [raw.NthElement(input=x, n=k, reverse=reverse) for reverse in (False, True)],
    ],
    *(TIES, np.int32(4)),
)


def oldest_top(x):
    test_util.set_producer_version(x.graph, 6)
    return raw.TopK(input=x, k=2)


case("top-k-oldest", oldest_top, TIES, reference=lambda x: tf.math.top_k(x, 2))
case(
    "top-k-approximate",
    lambda x: [tf.math.approx_max_k(x, 3), tf.math.approx_min_k(x, 2, 0)],
    floats(3, 7),
    free=False,
    reference=lambda x: [
        tf.math.top_k(x, 3),
        [tf.sort(x, 0)[:2], tf.argsort(x, 0)[:2]],
    ],
)
case(
    "in-top-k",
    lambda x, targets: [raw.InTopK(predictions=x, targets=targets, k=2), tf.math.in_top_k(targets, x, 1)],
    *(np.float32([[1, 2, 2], [3, 1, 2], [0, np.inf, 1], [1, 2, 3], [3, 1, 2]]), np.int32([1, 2, 1, 3, 1])),
)
case(
    "searches",
    lambda x, values: [
        tf.searchsorted(x, values),
        tf.searchsorted(x, values, "right", "int64"),
        raw.Bucketize(input=values, boundaries=[0, 1.5, 2]),
        raw.Bucketize(input=tf.cast(values, "int64"), boundaries=np.linspace(0, 3, 70).tolist()),
    ],
    *(np.sort(TIES), ints(3, 5, low=-1, high=5, dtype=np.float32)),
)
case(
    "searches-for-nan",
    lambda x, values: [tf.searchsorted(x, values, side) for side in ("left", "right")],
    *np.float32([[[1, 2, 3]], [[np.nan, 2, np.inf]]]),
)
case(
    "unique",
    lambda n, x: [
        *(tf.unique(n[0]), tf.unique_with_counts(x, "int64"), tf.unique(n[0, :0])),
        *(raw.UniqueV2(x=n, axis=[1]), raw.UniqueWithCountsV2(x=n[1], axis=ints(0))),
        raw.ListDiff(x=n[0], y=n[1, :1]),
    ],
    *(ints(2, 9, low=-1, high=2), np.float32([2, np.nan, -0.0, 0, 2, np.nan])),
)
case(
    "counts",
    lambda n, x: [
        tf.math.bincount(n),
        raw.Bincount(arr=n, size=3, weights=x),
        raw.DenseBincount(input=n, size=4, weights=x),
        raw.DenseBincount(input=n[0], size=7, weights=ints(0), binary_output=True),
        tf.histogram_fixed_width(x, [-1.0, 1.0], 5),
    ],
    *(ints(2, 6, low=0, high=5), floats(2, 6)),
)

KINDS = ("Max", "Min", "Prod", "Sum")
ROWS, IDS = floats(5, 2), np.int32([0, 0, 2, 2, 3])
case(
    "sorted-segments",
    lambda x, ids: [
        [getattr(raw, f"Segment{kind}")(data=data, segment_ids=ids) for kind in ("Max", "Mean", "Min", "Prod", "Sum")]
        for data in (x, tf.cast(x * 4, "int32"))
    ],
    *(ROWS, IDS),
)
case(
    "unsorted-segments",
    lambda x, ids: [
        getattr(raw, f"UnsortedSegment{kind}")(data=data, segment_ids=each, num_segments=4)
        for kind in KINDS
        for data, each in [(x, ids[:, 0]), (tf.cast(x * 4, "int64"), ids)]
    ],
    *(ROWS, np.int64([[3, 0], [-1, 0], [0, 3], [3, -5], [1, 1]])),
)
case(
    "sorted-segments-of-stated-number",
    lambda x, ids: [getattr(raw, f"Segment{kind}V2")(data=x, segment_ids=ids, num_segments=5) for kind in KINDS],
    *(ROWS, IDS),
    reference=lambda x, ids: [getattr(tf.math, f"unsorted_segment_{kind.lower()}")(x, ids, 5) for kind in KINDS],
)
case(
    "segments-of-chosen-rows",
    lambda x, rows, ids: [
        [
            getattr(raw, f"SparseSegment{kind}")(data=x, indices=rows, segment_ids=ids),
            getattr(raw, f"SparseSegment{kind}WithNumSegments")(data=x, indices=rows, segment_ids=ids, num_segments=6),
            getattr(raw, f"SparseSegment{kind}")(data=x, indices=rows[:0], segment_ids=ids[:0]),
        ]
        for kind in ("Mean", "SqrtN", "Sum")
    ],
    *(ROWS, np.int64([4, 1, 1, 0, 2]), IDS),
)
