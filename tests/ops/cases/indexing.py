"""Slices and gathers."""

import numpy as np
import tensorflow as tf

from tests.ops.table import bools, case, floats, ints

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
case("reverse", lambda x: [tf.reverse(x, [0, -1]), tf.reverse(x, [])], CUBE)
case(
    "gather",
    lambda x, i: [tf.raw_ops.Gather(params=x, indices=i), tf.gather(x, i, axis=-1), tf.gather(x, 2, axis=1)],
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
