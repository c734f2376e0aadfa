"""Non-maximum suppression."""

import numpy as np
import tensorflow as tf

from tests.ops.table import case, floats

combined = tf.image.combined_non_max_suppression


def boxes(*shape):
    """Some leave the unit square, and some have their corners swapped."""
    corners = floats(*shape, 2, low=-0.1, high=0.8)
    return np.concatenate([corners, corners + floats(*shape, 2, low=-0.1, high=0.6, seed=1)], -1)


def scores(*shape):
    """No two are equal: TensorFlow's combined suppression leaves the order of equals open."""
    return (floats(np.prod(shape)).argsort() / np.prod(shape)).astype(np.float32).reshape(shape)


for name, sets in {"shared": 1, "per-class": 3}.items():
    case(
        f"combined-nms-{name}",
        lambda b, s: [
            combined(b, s, 4, 9, 0.3),
            combined(b, s, 30, 20, 0.2, 0.85, clip_boxes=False),
            combined(b, s, 2, 50, 0.5, 0.1, pad_per_class=True),
            combined(b, s, 4, 5, 0.5, 2.0),
        ],
        *(boxes(3, 25, sets), scores(3, 25, 3)),
    )
