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

case(
    "nearest-of-other-types",
    lambda x: [tf.image.resize(tf.cast(x, dtype), [4, 6], "nearest") for dtype in ("int16", "int64", "half", "double")],
    ints(1, 2, 3, 1),
)
for grid, flags in GRIDS.items():
    case(
        f"ResizeBicubic-{grid}",
        lambda x, size, flags=flags: resized("ResizeBicubic", x, [(9, 5), (1, 14), size], **flags),
        *(floats(2, 4, 14, 3), np.int32([3, 31])),
    )
case(
    "ResizeArea",
    lambda x: [resized("ResizeArea", x, [(3, 5), (7, 17), (1, 1)], align_corners=each) for each in (False, True)],
    ints(2, 7, 13, 2, low=0, high=256, dtype=np.uint8),
)
for kernel in "lanczos1 lanczos3 lanczos5 gaussian box triangle keyscubic mitchellcubic".split():
    case(
        f"ScaleAndTranslate-{kernel}",
        lambda x, kernel=kernel: [
            tf.raw_ops.ScaleAndTranslate(
                images=x, size=size, scale=scale, translation=shift, kernel_type=kernel, antialias=smooth
            )
            for size, scale, shift, smooth in [
                ((9, 4), (1.5, 4 / 13), (0, 0), True),
                ((5, 9), (0.5, 0.7), (1, -2), False),
            ]
        ],
        floats(2, 6, 13, 2),
    )

# Whole, flipped, partly outside, a point, and one whose last row lies on the edge only if it is rounded right.
BOXES = np.float32([[0, 0, 1, 1], [0.9, 0.8, 0.1, 0.3], [-0.2, 0.4, 0.7, 1.3], [0.5] * 4, [0.1, 0.3, 1, 1]])
for method in ("bilinear", "nearest"):
    case(
        f"crop-and-resize-{method}",
        lambda x, boxes, pictures, method=method: [
            tf.image.crop_and_resize(x, boxes, pictures, (7, 4), method, -7),
            tf.image.crop_and_resize(tf.cast(x + 2, tf.uint8), boxes, pictures, (1, 11), method),
            tf.image.crop_and_resize(x, boxes[:0], pictures[:0], (2, 3), method),
        ],
        *(floats(2, 6, 8, 3), BOXES, np.int32([1, 0, 0, 1, 1])),
    )

TRANSFORMS = np.float32([[1.3, 0.4, -9.2, -0.7, 2.1, 3.3, 0, 0], [3.9, 0.1, 0.2, 0.2, -1.1, -0.4, 0.01, -0.25]])
for mode in ("CONSTANT", "NEAREST", "REFLECT", "WRAP"):
    case(
        f"projective-{mode}",
        lambda x, transforms, mode=mode: [
            tf.raw_ops.ImageProjectiveTransformV3(
                images=x,
                transforms=transforms,
                output_shape=[6, 7],
                fill_value=5,
                interpolation="BILINEAR",
                fill_mode=mode,
            ),
            tf.raw_ops.ImageProjectiveTransformV2(
                images=x, transforms=transforms[:1], output_shape=[5, 9], interpolation="NEAREST", fill_mode=mode
            ),
        ],
        *(floats(2, 4, 5, 2), TRANSFORMS),
    )


def glimpses(x, offsets):
    results = [
        function(
            input=x, size=[3, 2], offsets=offsets * (1 if unit else 3), centered=centered, normalized=unit, **ZEROS
        )
        for function in (tf.raw_ops.ExtractGlimpse, tf.raw_ops.ExtractGlimpseV2)
        for centered, unit in itertools.product([False, True], repeat=2)
    ]
    noisy = tf.raw_ops.ExtractGlimpseV2(input=x, size=[3, 2], offsets=offsets)
    return [results, tf.where(tf.equal(results[-1], 0), 0.0, noisy), (noisy >= 1) & (noisy <= 2)]


ZEROS = {"uniform_noise": False, "noise": "zero"}
case("glimpses", glimpses, floats(2, 5, 6, 2, low=1), np.float32([[0.3, -0.2], [-0.9, 0.95]]))
case(
    "colours",
    lambda x: [
        tf.image.rgb_to_hsv(x),
        tf.image.hsv_to_rgb(x),
        tf.image.adjust_hue(x, -0.3),
        tf.image.adjust_saturation(x, 1.7),
        tf.image.adjust_contrast(x, 0.4),
    ],
    np.concatenate([floats(2, 3, 8, 3, low=0, high=1), ints(2, 3, 8, 3, low=0, high=3) / np.float32(2)], dtype="f"),
)
