"""Every resize, under each legal pair of its flags."""

import itertools

import numpy as np
import tensorflow as tf

from tests.ops.table import case, floats, ints

GRIDS = {"legacy": {}, "corners": {"align_corners": True}, "centres": {"half_pixel_centers": True}}
RAMP = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1)


def resized(op, x, sizes, **flags):
    return [getattr(tf.raw_ops, op)(images=x, size=size, **flags) for size in sizes]


for op, (grid, flags) in itertools.product(["ResizeNearestNeighbor", "ResizeBilinear"], GRIDS.items()):
    case(
        f"{op}-{grid}",
        lambda ramp, x, pixels, size, op=op, flags=flags: [
            # 41 times a 41st is less than 1 in float32.
            resized(op, ramp, [(5, 7), (5, 5), (3, 3), (9, 123), (1, 1)], **flags),
            resized(op, x, [(2, 7), (8, 28), (3, 46), (4, 1), size, tf.shape(x)[1:3] * [2, 4]], **flags),
            resized(op, pixels, [(7, 3), (8, 10)], **flags),
        ],
        *(RAMP, floats(2, 4, 14, 3), ints(1, 4, 5, 3, low=0, high=256, dtype=np.uint8), np.int32([6, 9])),
    )
