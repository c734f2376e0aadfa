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

raw = tf.raw_ops
for name, count in {"some": 40, "none": 0}.items():
    case(
        f"nms-{name}",
        lambda b, s, overlaps: [
            raw.NonMaxSuppression(**(first := {"boxes": b, "scores": s, "max_output_size": 25}), iou_threshold=0.3),
            raw.NonMaxSuppressionV2(**first, iou_threshold=0.1),
            raw.NonMaxSuppressionV3(**(third := first | {"iou_threshold": 0.2, "score_threshold": 0.25})),
            [raw.NonMaxSuppressionV4(**third, pad_to_max_output_size=pads) for pads in (False, True)],
            [raw.NonMaxSuppressionV5(**third, soft_nms_sigma=each, pad_to_max_output_size=True) for each in (0, 0.1)],
            tf.image.non_max_suppression_with_scores(b, s - 0.5, 30, soft_nms_sigma=0.5),
            tf.image.non_max_suppression_with_scores(b, s, 30, 0.2, soft_nms_sigma=tf.reduce_sum(s) * 0),
            tf.image.non_max_suppression_overlaps(overlaps, s, 9, 1.2, 0.1),
        ],
        *(boxes(count), np.round(scores(count) * 16) / 16, floats(count, count)),  # with ties
    )
