"""Shapes, and tensors that are joined, split, padded or filled."""

import numpy as np
import tensorflow as tf

from tests.ops.table import case, floats, ints

raw = tf.raw_ops
CUBE = floats(3, 4, 6)

case(
    "passing-on",
    lambda x: [
        *(raw.Snapshot(input=x), tf.stop_gradient(x), tf.identity_n([x, x])),
        *(raw.DebugGradientIdentity(input=x), raw.DeepCopy(x=x), tf.guarantee_const(x), raw.PreventGradient(input=x)),
        tf.compat.v1.placeholder_with_default(x, None),
        tf.tuple([x], control_inputs=[tf.no_op()]),
    ],
    CUBE,
)
case(
    "sizes",
    lambda x: [raw.Shape(input=x), raw.Size(input=x, out_type="int64"), raw.Rank(input=x), raw.ShapeN(input=[x, x[0]])],
    CUBE,
)
case(
    "reshapes",
    lambda x: [
        tf.reshape(x, [tf.shape(x)[0], -1, 2]),
        tf.squeeze(tf.expand_dims(x, -2), [2]),
        tf.transpose(x, [2, 0, 1]),
        tf.broadcast_to(x[:, :1], [2, 3, 5, 6]),
        tf.broadcast_dynamic_shape(raw.Shape(input=x[:, :1]), raw.Shape(input=x[0])),
        tf.squeeze(x[:1, :, None]),
        *(tf.reshape(x[:0], [4, 0, 2]), tf.reshape(x[:0], [0, -1, 2]), tf.reshape(x[:0], [tf.shape(x[:0])[0], -1])),
    ],
    CUBE,
)
case(
    "joins",
    lambda x, y: [tf.concat([x, y], -1), raw.Concat(concat_dim=0, values=[x, y]), tf.stack([x, y], -2)],
    *(CUBE, -CUBE),
)
case(
    "splits",
    lambda x: [
        *(tf.split(x, 3, -1), tf.split(x, [1, -1, 0], 1), tf.unstack(x, 4, 1)),
        tf.unstack(raw.Shape(input=x)),
    ],
    CUBE,
)
case("tile", lambda x: [tf.tile(x, [2, 1, 3]), tf.tile(x, [1, 0, 1]), tf.tile(x[0, 0, 0], ints(0))], CUBE)
case(
    "mirror-pad",
    lambda x: [tf.pad(x, [[0, 0], [1, 3], [2, 0]], "REFLECT"), tf.pad(x, [[3, 0], [0, 0], [1, 6]], "SYMMETRIC")],
    CUBE,
)
case(
    "fills",
    lambda x: [
        *(tf.fill(tf.shape(x)[1:], x[0, 0, 0]), raw.ZerosLike(x=x), raw.OnesLike(x=x)),
        raw.Empty(shape=tf.shape(x), dtype="int32", init=True),
    ],
    CUBE,
)
case(
    "ranges",
    lambda n, x: [
        *(tf.range(n), tf.range(n, -3, -2), tf.range(n, n), tf.range(x, 100, 0.1)),
        *(raw.LinSpace(start=x, stop=3.0, num=n), raw.LinSpace(start=x, stop=3.0, num=1)),
    ],
    *(np.int32(7), np.float32(0.25)),
)
case(
    "parallel-stack",
    lambda x: tf.parallel_stack([x, -x]),
    floats(2, 3),
    free=False,
    reference=lambda x: tf.stack([x, -x]),
)
case("pad-of-a-scalar", lambda x: tf.pad(x, ints(0, 2)), np.float32(2))
case(
    "data-formats",
    lambda n: [
        raw.DataFormatDimMap(x=n),
        *(raw.DataFormatVecPermute(x=each) for each in (n, n[:2], tf.stack([n, -n], 1))),
    ],
    np.int32([3, -1, 0, 2]),
    free=False,
)
case(
    "inputs-of-unknown-rank",
    lambda x, n, ids: [
        *(x[n], x[:, :n], tf.slice(x, [n, 0, 0], [1, 2, -1]), tf.roll(x, n, 0), tf.reduce_sum(x), tf.nn.softmax(x)),
        *(tf.matmul(x, x, adjoint_b=True), tf.math.unsorted_segment_sum(x, ids, 2), tf.dynamic_partition(x, ids, 2)),
    ],
    *(floats(3, 2, 4), np.int32(1), np.int32([1, 0, 1])),
    free=[None] * 3,
)


def rank_from_set_shape(x):
    squeezed = tf.squeeze(x)
    squeezed.set_shape([None, 3])
    squeezed.op._set_attr("_output_shapes", tf.compat.v1.AttrValue(list={"shape": [squeezed.shape.as_proto()]}))
    return tf.one_hot(squeezed, 2, axis=1)


case("rank-from-set-shape", rank_from_set_shape, ints(2, 1, 3, low=0, high=2))
