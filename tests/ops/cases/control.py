"""Branches, loops and lists, in both of TensorFlow's forms."""

import tensorflow as tf

from tests.ops.table import case, floats

case(
    "if-constant",
    tf.function(lambda x: tf.cond(tf.identity(False), lambda: tf.raw_ops.Qr(input=x)[0], lambda: x + 1)),
    floats(2, 2),
)
