"""Reductions, scans and sorting."""

import tensorflow as tf

from tests.ops.table import bools, case, floats

ARITHMETIC = (tf.reduce_sum, tf.reduce_mean, tf.reduce_prod, tf.reduce_max, tf.reduce_min)


def along_many_axes(*reductions):
    return lambda x: [[f(x), f(x, -1), f(x, [0, 2], keepdims=True), f(x, [])] for f in reductions]


case("reductions", along_many_axes(*ARITHMETIC), floats(3, 4, 5))
case("all-and-any", along_many_axes(tf.reduce_all, tf.reduce_any), bools(2, 4, 2))
case("arg-extremes", lambda x: [tf.argmax(x, -1), tf.argmin(x, 0, "int32")], floats(3, 4, 5).round())
