"""Faults that other converters have shipped, each as the small case that shows it. `pytest -k fault-` runs them."""

import numpy as np
import tensorflow as tf

from tests.ops.cases.convolutions import ONE_HOT, dealt_out, transposed
from tests.ops.cases.networks import batch_norm, conv, picture_case
from tests.ops.cases.resizing import GRIDS, RAMP, resized
from tests.ops.cases.sequences import BATCH, STEPS, UNITS, WIDTH, X, by_cudnn, by_the_manual
from tests.ops.cases.suppression import boxes, combined, scores
from tests.ops.table import case, floats

case(
    "fault-bilinear-ignores-half-pixel-centres",
    lambda x: [resized("ResizeBilinear", x, [(5, 7)], **flags) for flags in GRIDS.values()],
    RAMP,
)
case(
    "fault-nearest-rounds-ties-wrongly",
    lambda x: [
        resized("ResizeNearestNeighbor", x[:, :, :3], [(1, 5)], align_corners=True),
        resized("ResizeNearestNeighbor", x, [(1, 2)], half_pixel_centers=True),
    ],
    np.arange(4, dtype=np.float32).reshape(1, 1, 4, 1),
)
picture_case("fault-same-padding-ignores-dilation", lambda x: conv(x, 3, 2, dilations=2), 1, 7, 8, 3)
picture_case(
    "fault-space-to-batch-with-unequal-blocks",
    lambda x: [
        dealt_out(x, [2, 3], "SAME", lambda x: conv(x, 3, 2, 1, "VALID")),
        tf.nn.convolution(x[0], floats(3, 3, 2), None, "SAME", None, [3]),
    ],
    *(1, 7, 8, 3),
)
case(
    "fault-transposed-convolution-padded-differently",
    lambda x: [transposed(x, size, 2, "SAME", extra) for size in (3, 4) for extra in [(0, 0), (1, 1)]],
    ONE_HOT,
    free=[[None, None, None, 1]],
)
case("fault-new-axes-after-an-ellipsis", lambda x: x[..., None, None], floats(2, 3))
case("fault-floor-division-truncates", lambda x: -((-x) // 3), np.int32([3, 7, 10]))
case(
    "fault-select-lets-nan-through",
    lambda x: [
        where(test(value), tf.zeros_like(x), value)
        for where in (tf.where, tf.compat.v1.where)
        for test, value in [(tf.math.is_nan, tf.sqrt(x)), (tf.math.is_inf, 1 / (x + 1))]
    ],
    np.float32([-1, 4]),
)
case(
    "fault-int64-constants-clamped",
    lambda ids: [
        tf.strided_slice(ids, np.int64([1]), np.int64([2**63 - 1]), np.int64([1])),
        *(ids > 2**40, tf.equal(ids, 2**53 + 1), ids // (2**40 + 1), ids % (2**40 - 1), tf.minimum(ids, 2**53)),
    ],
    np.int64([2**40 - 1, 2**40, 2**40 + 1, 2**53, 2**53 + 1]),
)
picture_case("fault-scale-folded-into-a-shared-conv", lambda x: ((y := conv(x, 3, 4)), y * floats(4)), 2, 5, 6, 3)
picture_case("fault-norm-folded-into-a-shared-conv", lambda x: ((y := conv(x, 3, 4)), batch_norm(y)), 2, 5, 6, 3)


def layer_norm(x):
    """As Keras spelled it in TensorFlow 2.3: each row is a channel of a batch norm in training mode."""
    rows = tf.reduce_prod(tf.shape(x)[:-1])
    pictures = tf.reshape(x, [1, rows, x.shape[-1], 1])
    ones, zeros = tf.fill([rows], 1.0), tf.fill([rows], 0.0)
    normed = tf.compat.v1.nn.fused_batch_norm(pictures, ones, zeros, data_format="NCHW")[0]
    return tf.reshape(normed, tf.shape(x)) * floats(x.shape[-1]) + floats(x.shape[-1], seed=1)


for batch in (1, 3):
    case(f"fault-layer-norm-taken-for-inference-{batch}", layer_norm, floats(batch, 5, 8), free=[[None, 5, 8]])


def segformer_block(x):
    """Attention over a picture that a convolution has shrunk, and then a depthwise convolution between two layers."""

    def heads(tokens, seed):
        projected = tf.reshape(layer_norm(tokens) @ floats(8, 8, seed=seed) / 4, [tf.shape(x)[0], -1, 2, 4])
        return tf.transpose(projected, [0, 2, 1, 3])

    shrunk = conv(x, 2, 8, 2, "VALID")
    weights = tf.nn.softmax(tf.matmul(heads(x, 0), heads(shrunk, 1), transpose_b=True) / 2)
    x += tf.reshape(tf.transpose(weights @ heads(shrunk, 2), [0, 2, 1, 3]), [-1, 4, 4, 8])
    mixed = tf.nn.depthwise_conv2d(layer_norm(x) @ floats(8, 16), floats(3, 3, 16, 1) / 9, [1] * 4, "SAME")
    return x + tf.nn.gelu(mixed) @ floats(16, 8)


case(
    "fault-right-at-batch-one-only",
    segformer_block,
    floats(2, 4, 4, 8),
    free=[[None, 4, 4, 8]],
    reference=lambda x: tf.concat([segformer_block(x[:1]), segformer_block(x[1:])], 0),
)
case(
    "fault-combined-nms-drops-candidates",
    lambda b, s: combined(b, s, 100, 300, 0.5, 0.6, clip_boxes=False),
    *(boxes(1, 2048, 1) * 640, scores(1, 2048, 90)),
    free=False,
)
# Every box but the one ranked last hides behind the first.
CROWD = np.float32([[0, 0, 0.5, 0.5]] * 5999 + [[0.6, 0.6, 0.9, 0.9]]).reshape(1, -1, 1, 4)
case(
    "fault-combined-nms-drops-the-last-candidate",
    lambda b, s: combined(b, s, 5, 5),
    *(CROWD, np.linspace(1, 0.1, 6000, dtype=np.float32).reshape(1, -1, 1)),
)
# In pixels. The overlaps with the first are just under, exactly and just over a half.
NEAR_HALF = np.float32([[0, 0, 200, 300], [0, 0, 200, 149.9], [0, 150, 200, 300], [0, 0, 100.1, 300]])
case(
    "fault-nms-assumes-normalised-boxes",
    lambda b, s: [
        tf.image.non_max_suppression(b, s, 9, 0.5),
        [combined(b[None, :, None], s[None, :, None], 4, 4, 0.5, clip_boxes=clip) for clip in (False, True)],
    ],
    *(NEAR_HALF, np.float32([0.9, 0.8, 0.7, 0.6])),
)
case(
    "fault-cudnn-gru-differs",
    lambda x, state: by_cudnn(x, state, state, None, "gru", 1, 1, "V2"),
    *(X, floats(1, BATCH, UNITS)),
    free=[[None, None, WIDTH], [1, None, UNITS]],
    reference=lambda x, state: by_the_manual(x, state, state, np.full(BATCH, STEPS), "gru", 1, 1),
)
