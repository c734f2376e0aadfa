"""Slices, gathers, scatters and diagonals."""

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tests.ops.table import bools, case, floats, ints

raw = tf.raw_ops
CUBE = floats(3, 4, 5)

case("strided-slice", lambda x: [x[1], x[-1, 1:], x[:, ::2, -2], x[::-1, 3:0:-2], x[2:1], x[-9:9], x[-9::-1]], CUBE)
case("strided-slice-masks", lambda x: [x[..., 1], x[None, 0, ..., None, 1:], x[:, None, 1, None], x[...]], CUBE)
case(
    "strided-slice-by-inputs",
    lambda x, i, j: [x[i], x[i, :, j], x[..., j, i], x[i, 2, j], x[:j, i:], x[::j], x[i:, ::i], x[0, j, ..., None, i]],
    *(CUBE, np.int32(1), np.int32(-2)),
)
case(
    "slice",
    lambda x, n: [tf.slice(x, [1, 0, 2], [-1, 4, 2]), tf.slice(x, [0, n, 0], [n, -1, n - 3])],
    *(CUBE, np.int32(2)),
)
case(
    "reverse",
    lambda x: [tf.reverse(x, [0, -1]), tf.reverse(x, []), raw.Reverse(tensor=x, dims=[False, True, True])],
    CUBE,
)
case(
    "gather",
    lambda x, i: [raw.Gather(params=x, indices=i), tf.gather(x, i, axis=-1), tf.gather(x, 2, axis=1)],
    *(CUBE, ints(2, 3, low=0, high=3)),
)
case(
    "gather-batched",
    lambda x, i: [tf.gather(x, i, axis=axis, batch_dims=dims) for axis, dims in [(1, 1), (2, 1), (2, 2), (-1, -1)]],
    *(CUBE, ints(3, 4, 2, low=0, high=4, dtype=np.int64)),
)
case(
    "gather-points",
    lambda x, i: [tf.gather_nd(x, i), tf.gather_nd(x, i[0, 0]), tf.gather_nd(x, i[..., :1])],
    *(CUBE, ints(2, 2, 3, low=0, high=3)),
    free=[[None] * 3, [None, None, 3]],
)
case("where", lambda x, b: [tf.where(x), tf.where(b), tf.where(x > 9)], ints(9), bools(3, 4))
case(
    "one-hot",
    lambda i: [tf.one_hot(i, 4), tf.one_hot(i, 3, 5, -1, axis=0), tf.one_hot(i, 3, True, False, axis=1)],
    ints(2, 3, low=-2, high=5),
)
case(
    "gather-points-out-of-range",
    lambda x, i: raw.GatherNd(params=x, indices=i, bad_indices_policy="IGNORE"),
    *(CUBE, np.int32([[0, 1], [3, 0], [2, -1], [2, 3]])),
    free=[[None] * 3, [None, 2]],
)
case(
    "gather-nothing",
    lambda x, i: [tf.gather(x, i), tf.gather_nd(x, i), tf.gather_nd(x, ints(2, 0))],
    CUBE,
    ints(0, 2),
    free=False,
)


def from_a_variable(x, i):
    handle = raw.VarHandleOp(dtype=x.dtype, shape=x.shape, shared_name="table")
    with tf.control_dependencies([raw.AssignVariableOp(resource=handle, value=x)]):
        given = {"resource": handle, "indices": i, "dtype": x.dtype}
        return [raw.ResourceGather(**given), raw.ResourceGather(**given, batch_dims=1), raw.ResourceGatherNd(**given)]


case("gather-from-a-variable", from_a_variable, CUBE, ints(3, 2, low=0, high=3), free=[[None] * 3, [None, 2]])
case("mask", lambda x, b: [tf.boolean_mask(x, b), tf.repeat(x[0, 0], tf.range(5))], CUBE, bools(3, 4))
case(
    "roll", lambda x, n: [tf.roll(x, [1, -7], [0, -1]), tf.roll(x, n, 1), tf.roll(x, [1, 2], [2, 2])], CUBE, np.int32(6)
)
case(
    "reverse-sequences",
    lambda x, n: [tf.reverse_sequence(x, n, 1, 0), tf.reverse_sequence(tf.transpose(x), n - n // 3, 0, 2)],
    *(CUBE, np.int32([4, 0, 2])),
)
for dtype in (np.bool_, np.int8, np.int16, np.int64, np.float16, np.float64):
    case(
        f"moves-of-{dtype.__name__}",
        lambda x, i: [
            *(
                tf.gather(x, i),
                tf.gather_nd(x, i[None]),
                tf.transpose(x)[::-1],
                tf.concat([x, x], 1),
                tf.tile(x, [2, 1]),
            ),
            *(tf.pad(x, [[1, 0], [0, 1]]), tf.split(x, 2), tf.where(i[:, None] > 0, x, x[::-1]), tf.zeros_like(x)),
            tf.tensor_scatter_nd_update(x, i[:1, None], x[:1]),
        ],
        *(ints(2, 3, low=0, high=3, dtype=dtype), np.int32([1, 0])),
        free=[[None, None], [2]],
    )

POINTS = np.int32([[0, 1], [2, 3], [0, 1], [1, 0]])  # one is there twice
case(
    "scatters",
    lambda x, i, rows: [
        [
            getattr(raw, f"TensorScatter{kind}")(tensor=x, indices=i, updates=rows)
            for kind in ("Add", "Max", "Min", "Sub")
        ],
        raw.ScatterNdNonAliasingAdd(input=x, indices=i, updates=rows),
        tf.tensor_scatter_nd_update(x, i[1:], rows[1:]),
        tf.tensor_scatter_nd_update(x, i[:0], rows[:0]),
        tf.scatter_nd(i, rows, tf.shape(x)),
        tf.scatter_nd(i[None], tf.cast(rows[None, :, 0] * 9, "int64"), [3, 4]),
        raw.ScatterNd(indices=i - 1, updates=rows, shape=[3, 4, 5], bad_indices_policy="IGNORE"),
    ],
    *(CUBE, POINTS, floats(4, 5)),
)
case(
    "rows-in-place",
    lambda x, i: [
        getattr(raw, f"Inplace{kind}")(x=x + n, i=i, v=-x[:2]) for n, kind in enumerate(["Add", "Sub", "Update"])
    ],
    *(floats(3, 2), np.int32([2, 0])),
)
case(
    "slice-updates",
    lambda x: [
        raw.TensorStridedSliceUpdate(
            input=x, begin=[1, 3], end=[2, 0], strides=[1, -2], value=-x[0, :2], shrink_axis_mask=1
        ),
        tf.gradients(x[1:, None, ..., ::2] ** 2, x),
    ],
    CUBE,
)
case(
    "partitions",
    lambda x, parts, order: [
        pieces := tf.dynamic_partition(x, parts, 4),
        tf.dynamic_stitch(tf.dynamic_partition(tf.range(3), parts, 4), pieces),
        tf.dynamic_stitch([order, order[0]], [x, -x[0]]),
        raw.ParallelDynamicStitch(indices=[order], data=[x]),
        tf.math.invert_permutation(order),
        tf.unravel_index(order * 5, [3, 4]),
    ],
    *(floats(3, 2), np.int32([2, 0, 2]), np.int32([1, 2, 0])),
)

BANDS = [
    (0, "RIGHT_LEFT"),
    (-1, "LEFT_LEFT"),
    ((-1, 2), "RIGHT_LEFT"),
    ((-2, 1), "LEFT_RIGHT"),
    ((1, 2), "RIGHT_RIGHT"),
]
for k, align in BANDS:
    case(
        f"diagonals-{k}",
        lambda x, k=k, align=align: [
            packed := raw.MatrixDiagPartV3(input=x, k=k, padding_value=9.0, align=align),
            raw.MatrixSetDiagV3(input=x, diagonal=-packed, k=k, align=align),
            raw.MatrixDiagV3(diagonal=packed, k=k, num_rows=-1, num_cols=-1, padding_value=7.0, align=align),
            raw.MatrixDiagV3(diagonal=packed, k=k, num_rows=3, num_cols=4, padding_value=0.0, align=align),
        ],
        floats(2, 3, 4),
        free=False,  # TensorFlow cannot trace it otherwise
    )
case(
    "diagonals-of-older-ops",
    lambda x: [
        packed := raw.MatrixDiagPartV2(input=x, k=(-1, 1), padding_value=9.0),
        raw.MatrixSetDiagV2(input=x, diagonal=-packed, k=(-1, 1)),
        raw.MatrixDiagV2(diagonal=packed, k=(-1, 1), num_rows=-1, num_cols=5, padding_value=7.0),
        *(
            main := raw.MatrixDiagPart(input=x),
            raw.MatrixDiag(diagonal=main),
            raw.MatrixSetDiag(input=x, diagonal=-main),
        ),
        *(square := raw.Diag(diagonal=main), raw.DiagPart(input=square)),
    ],
    floats(2, 3, 4),
    free=False,  # TensorFlow cannot trace it otherwise
)
case(
    "diagonals-of-free-sizes",
    lambda x: [tf.linalg.diag(tf.linalg.diag_part(x, k=(-1, 2)), k=1), tf.linalg.trace(x)],
    CUBE,
)
case(
    "bands", lambda x, n: [tf.linalg.band_part(x, *limits) for limits in [(-1, 0), (0, -1), (n, 2)]], CUBE, np.int32(1)
)
case(
    "moving-slices",
    lambda x, at: [
        [xla.dynamic_slice(x, starts, [2, 4, 1]), xla.dynamic_update_slice(x, -x[:, 1:3, :1], starts)]
        for starts in (at, at * 9 - 9)
    ],
    *(CUBE, np.int32([0, 1, 3])),
)
