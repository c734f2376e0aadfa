"""Convolutions beyond the plain two-dimensional one."""

import itertools

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_library, op_def_registry

from tests.ops.cases.networks import conv, picture_case
from tests.ops.table import case, floats, ints


def transposed(x, size, stride, padding, extra=(0, 0), **options):
    """`extra` picks among the sizes that a convolution would shrink to those of `x`."""
    batch, height, width = (tf.shape(x)[axis] for axis in range(3))
    smallest = 1 if padding == "SAME" else size
    sizes = [(each - 1) * stride + smallest + more for each, more in zip((height, width), extra, strict=True)]
    kernel = floats(size, size, 2, x.shape[-1])
    return tf.nn.conv2d_transpose(x, kernel, [batch, *sizes, 2], stride, padding, **options)


ONE_HOT = np.eye(1, 12, 5, dtype=np.float32).reshape(1, 3, 4, 1)
for size, padding in itertools.product([1, 3, 4], ["SAME", "VALID"]):
    case(
        f"transposed-{size}-{padding}",
        lambda hot, x, size=size, padding=padding: [
            [transposed(hot, size, 2, padding, extra) for extra in [(0, 1), (1, 0)]],
            [transposed(x, size, stride, padding, (0, stride - 1)) for stride in (1, 3)],
        ],
        *(ONE_HOT, floats(2, 3, 2, 3)),
        free=[[None, None, None, 1], [None, None, None, 3]],
    )


def u_net(x):
    skip = tf.nn.relu(conv(x, 3, 4))
    low = conv(tf.nn.max_pool2d(skip, 2, 2, "VALID"), 3, 8)
    shape = tf.shape(low)
    up = tf.nn.conv2d_transpose(low, floats(3, 3, 4, 8), [shape[0], shape[1] * 2, shape[2] * 2, 4], 2) + floats(4)
    repeated = tf.image.resize(low, shape[1:3] * 2, "nearest")
    return conv(tf.concat([tf.nn.relu(up), skip, repeated], -1), 1, 2)


picture_case("u-net", u_net, 2, 6, 8, 3)


raw = tf.raw_ops
EXPLICIT = [[0, 0], [1, 2], [0, 1], [0, 0]]


def channels_first(function, rank=4):
    """A case's function and its reference, from one that takes a tensor and whether its channels come first."""
    there, back = [0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1]
    return lambda x: tf.transpose(function(tf.transpose(x, there), True), back), lambda x: function(x, False)


def layout_case(name, function, *shape):
    first, last = channels_first(function, len(shape))
    picture_case(name, lambda x: (first(x), last(x)), *shape, reference=lambda x: (last(x), last(x)))


picture_case(
    "transposed-variants",
    lambda x: [
        tf.nn.conv2d_transpose(x, floats(3, 2, 2, 3), [2, 5, 8, 2], 2, EXPLICIT),
        tf.nn.atrous_conv2d_transpose(x, floats(3, 3, 2, 3), [2, 3, 4, 2], 2, "SAME"),
        tf.nn.conv1d_transpose(x[:, 0], floats(4, 2, 3), [2, 11, 2], 3),
        tf.nn.conv3d_transpose(x[:, None], floats(2, 3, 1, 2, 3), [2, 2, 5, 8, 2], 2),
        raw.Conv2DBackpropInput(
            input_sizes=[6, 7], filter=floats(3, 3, 2, 3), out_backprop=x, strides=[1, 2, 2, 1], padding="SAME"
        ),
        tf.nn.depthwise_conv2d_backprop_input([2, 5, 8, 3], floats(3, 3, 3, 1), x, [1, 2, 2, 1], "SAME"),
    ],
    *(2, 3, 4, 3),
)
picture_case(
    "transposed-like-a-tensor",
    lambda x: raw.Conv2DBackpropInputV2(
        input=x, filter=floats(3, 3, 3, 4), out_backprop=conv(x, 3, 4, 2), strides=[1, 2, 2, 1], padding="SAME"
    ),
    *(2, 5, 6, 3),
    reference=lambda x: tf.nn.conv2d_transpose(conv(x, 3, 4, 2), floats(3, 3, 3, 4), tf.shape(x), 2),
)
layout_case(
    "transposed-NCHW",
    lambda x, first: tf.nn.conv2d_transpose(
        x, floats(3, 3, 2, 3), [2, 2, 6, 7] if first else [2, 6, 7, 2], 2, data_format="NCHW" if first else "NHWC"
    ),
    *(2, 3, 4, 3),
)
for padding in ("SAME", "VALID"):
    layout_case(
        f"conv3d-{padding}",
        lambda x, first, padding=padding: tf.nn.convolution(
            x, floats(2, 3, 1, 3, 4), [1, 2, 3], padding, "NCDHW" if first else "NDHWC"
        ),
        *(2, 4, 5, 7, 3),
    )
# SAME never crops. TensorFlow's own Conv3D kernel for CPUs does, against its manual, so the reference is VALID.
picture_case(
    "conv3d-stride-wider-than-kernel",
    lambda x: tf.nn.conv3d(x, floats(1, 1, 1, 3, 2), [1, 1, 1, 3, 1], "SAME"),
    *(1, 2, 2, 6, 3),
    reference=lambda x: tf.nn.conv3d(x, floats(1, 1, 1, 3, 2), [1, 1, 1, 3, 1], "VALID"),
)
picture_case("conv1d", lambda x: tf.nn.conv1d(x, floats(3, 3, 4), 2, "SAME"), 2, 8, 3)
case(
    "conv-of-any-rank",
    lambda x: raw.Conv(input=x, filter=floats(3, 2, 3, 4), strides=[1, 2, 1, 1], padding="SAME", batch_dims=2),
    floats(2, 3, 4, 5, 3),
    reference=lambda x: tf.nn.conv2d(x, floats(3, 2, 3, 4), [1, 2, 1, 1], "SAME"),
)
for dtype in (np.float16, np.float64, np.int32):
    case(
        f"conv-{dtype.__name__}",
        lambda x, dtype=dtype: [
            tf.nn.conv2d(x, ints(3, 2, 4, 5, dtype=dtype), 2, "SAME"),
            tf.nn.conv2d(x, ints(2, 2, 2, 6, dtype=dtype), 1, EXPLICIT),
            tf.nn.dilation2d(x, ints(3, 2, 4, dtype=dtype), [1, 2, 1, 1], "SAME", "NHWC", [1, 1, 2, 1]),
        ],
        ints(2, 5, 6, 4, dtype=dtype),
        free=[[None, None, None, 4]],
    )
picture_case(
    "dilation2d", lambda x: tf.nn.erosion2d(x, floats(2, 3, 3), [1, 1, 2, 1], "VALID", "NHWC", [1, 2, 1, 1]), 2, 6, 7, 3
)


def dealt_out(x, rates, padding, function):
    return tf.nn.with_space_to_batch(x, rates, padding, lambda x, *_: function(x), filter_shape=[3] * len(rates))


DILATED = {
    "unequal": (lambda x: dealt_out(x, [2, 3], "SAME", lambda x: conv(x, 3, 4, 1, "VALID")), (2, 7, 8, 3)),
    "valid": (lambda x: tf.nn.atrous_conv2d(x, floats(3, 2, 3, 4), 2, "VALID"), (2, 7, 8, 3)),
    "depthwise": (lambda x: tf.nn.depthwise_conv2d(x, floats(3, 3, 3, 2), [1] * 4, "SAME", None, [2, 2]), (1, 7, 8, 3)),
    "1d": (lambda x: tf.nn.convolution(x, floats(2, 3, 4), None, "SAME", None, [4]), (2, 9, 3)),
    "3d": (lambda x: tf.nn.convolution(x, floats(2, 3, 2, 3, 2), None, "SAME", None, [2, 1, 3]), (1, 3, 4, 5, 3)),
    "with-bias": (
        lambda x: dealt_out(x, [2, 2], "SAME", lambda x: tf.nn.relu(conv(x, 3, 4, 1, "VALID") + floats(4))),
        (2, 5, 8, 3),
    ),
}
for name, (function, shape) in DILATED.items():
    picture_case(f"dilated-{name}", function, *shape)
case(
    "dilated-near-misses",
    lambda x: [
        tf.batch_to_space(function(tf.space_to_batch(x, [2, 2], [[1, 1], [0, 2]])), blocks, crops)
        for function, blocks, crops in [
            (lambda x: conv(x, 3, 2), [2, 2], [[0, 0], [0, 0]]),
            (lambda x: conv(x, 2, 2, 2, "VALID"), [2, 2], [[0, 0], [0, 0]]),
            (lambda x: conv(x, 2, 2, 1, "VALID"), [4, 1], [[0, 0], [0, 0]]),
            (lambda x: conv(x, 2, 2, 1, "VALID"), [2, 2], [[2, 0], [1, 3]]),
            (lambda x: conv(x, 2, 2, 1, "VALID") * floats(3, 1), [2, 2], [[0, 0], [0, 0]]),
            (lambda x: conv(x + 1, 2, 2, 1, "VALID"), [2, 2], [[0, 0], [0, 0]]),
            (lambda x: tf.transpose(conv(x, 2, 2, 1, "VALID"), [0, 2, 1, 3]), [2, 2], [[0, 0], [0, 0]]),
        ]
    ],
    floats(2, 6, 6, 3),
    free=[[None, None, None, 3]],
)


def internal_op(op_type, inputs, **attrs):
    """Python has no function for the ops that only graph optimisers write."""
    defaults = {attr.name: None for attr in op_def_registry.get(op_type).attr if attr.HasField("default_value")}
    defaults.pop("num_host_args", None)
    return op_def_library.apply_op(op_type, op_type.lstrip("_"), **inputs, **defaults | attrs)


def fused_convolutions(x):
    inputs, options = {"input": x, "filter": floats(3, 3, 3, 3)}, {"strides": [1, 1, 1, 1], "padding": "SAME"}
    norm = [floats(3), floats(3, seed=1), floats(3, seed=2), floats(3, low=0.5)]
    return [
        internal_op("_FusedConv2D", inputs, args=args, num_args=len(args), host_args=[], fused_ops=ops, **options)
        for ops, args in [
            (["BiasAdd", "Relu6"], [floats(3)]),
            (["BiasAdd", "LeakyRelu"], [floats(3)]),
            (["FusedBatchNorm", "Elu"], norm),
        ]
    ]


picture_case("fused-convolutions", fused_convolutions, 2, 4, 5, 3)
picture_case(
    "fused-depthwise",
    lambda x: internal_op(
        "_FusedDepthwiseConv2dNative",
        {"input": x, "filter": floats(3, 3, 3, 1), "args": [floats(3), x]},
        **{"strides": [1, 1, 1, 1], "padding": "SAME", "fused_ops": ["BiasAdd", "Add", "Relu"]},
    ),
    *(2, 4, 5, 3),
    reference=lambda x: tf.nn.relu(tf.nn.depthwise_conv2d(x, floats(3, 3, 3, 1), [1] * 4, "SAME") + floats(3) + x),
)
ACTIVATIONS = {
    "GeluApproximate": lambda x: tf.nn.gelu(x, True),
    "GeluExact": tf.nn.gelu,
    "Sigmoid": tf.sigmoid,
    "Tanh": tf.tanh,
}
case(
    "fused-matmul",
    lambda x: [
        internal_op(
            "_FusedMatMul",
            {"a": x, "b": floats(4, 3), "args": [floats(4)]},
            transpose_b=True,
            fused_ops=["BiasAdd", name],
        )
        for name in ACTIVATIONS
    ],
    floats(2, 3),
    reference=lambda x: [function(x @ floats(4, 3).T + floats(4)) for function in ACTIVATIONS.values()],
)
PADDED = {"paddings": EXPLICIT, "filter": floats(3, 3, 3, 2), "strides": [1, 2, 1, 1]}
picture_case(
    "fused-padding",
    lambda x: [
        raw.FusedPadConv2D(input=x, mode="REFLECT", padding="VALID", **PADDED),
        raw.FusedResizeAndPadConv2D(
            input=x, size=[7, 6], mode="SYMMETRIC", padding="SAME", resize_align_corners=True, **PADDED
        ),
    ],
    *(1, 4, 5, 3),  # TensorFlow's kernel is right for the first picture only
)
