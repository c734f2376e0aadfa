"""Fake quantisation, and TensorFlow's quantised tensors. Levels must match exactly."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import test_util

from tests.ops.cases.resizing import GRIDS
from tests.ops.table import case, floats, ints

raw = tf.raw_ops
# Eighths fall on the ties of scales that are powers of two.
VALUES = np.concatenate([floats(8, 3, low=-4, high=4), ints(8, 3, low=-30, high=30) / 8], dtype=np.float32)
LOWS, HIGHS = np.float32([-1.3, 0, 0.4]), np.float32([2.1, 0, 3])

case(
    "fake-quant",
    lambda x, lows, highs: [
        raw.FakeQuantWithMinMaxArgs(inputs=x),
        raw.FakeQuantWithMinMaxArgs(inputs=x, min=-1.875, max=1.875, num_bits=4),
        raw.FakeQuantWithMinMaxVars(inputs=x, min=-3, max=-0.5, num_bits=5, narrow_range=True),
        raw.FakeQuantWithMinMaxVars(inputs=x, min=lows[0], max=highs[0]),
        raw.FakeQuantWithMinMaxVarsPerChannel(inputs=x, min=lows, max=highs, num_bits=3),
    ],
    *(VALUES, LOWS, HIGHS),
)
case(
    "quantize-and-dequantize",
    lambda x: [
        raw.QuantizeAndDequantizeV2(input=x, input_min=0, input_max=0, num_bits=4),
        raw.QuantizeAndDequantizeV2(input=x, input_min=-2, input_max=1, num_bits=4, range_given=True),
        raw.QuantizeAndDequantizeV4(
            input=x, input_min=-2, input_max=1, num_bits=4, range_given=True, round_mode="HALF_UP"
        ),
        raw.QuantizeAndDequantizeV4(input=x, input_min=LOWS, input_max=HIGHS, axis=1, narrow_range=True),
        raw.QuantizeAndDequantizeV3(input=x, input_min=LOWS, input_max=HIGHS, num_bits=3, signed_input=False, axis=1),
    ],
    VALUES,
)


def oldest_round_trip(x):
    test_util.set_producer_version(x.graph, 21)
    return raw.QuantizeAndDequantize(input=x, num_bits=5, range_given=True, input_min=-1, input_max=3)


case("quantize-and-dequantize-oldest", oldest_round_trip, VALUES)


def plain(results):
    """NumPy has no quantised types."""
    return [
        tf.bitcast(each, each.dtype.name[1:]) if each.dtype.is_quantized else each for each in tf.nest.flatten(results)
    ]


def round_trips(x, dtype):
    results = []
    for low, high, options in [
        (-1.3, 2.1, {"mode": "MIN_COMBINED"}),
        (0.5, 0.5, {"mode": "MIN_COMBINED"}),
        (LOWS, HIGHS, {"mode": "MIN_COMBINED", "axis": 1}),
        (-1.3, 2.1, {"mode": "MIN_FIRST"}),
        (-3, 2.1, {"mode": "SCALED", "narrow_range": True}),
        (LOWS, HIGHS, {"mode": "SCALED", "axis": 1}),
    ]:
        levels, low, high = quantized = raw.QuantizeV2(input=x, min_range=low, max_range=high, T=dtype, **options)
        results += [quantized, raw.Dequantize(input=levels, min_range=low, max_range=high, **options)]
    for rounding in ("HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN"):
        high = np.iinfo(dtype.name[1:]).max / 4
        results.append(
            raw.QuantizeV2(input=x, min_range=-1, max_range=high, T=dtype, mode="SCALED", round_mode=rounding)
        )
    return plain(results)


for dtype in (tf.quint8, tf.qint8, tf.quint16, tf.qint16):
    case(f"quantize-{dtype.name}", lambda x, dtype=dtype: round_trips(x, dtype), VALUES)


def quantized(x, *names):
    x = tf.convert_to_tensor(x)
    results = tf.quantization.quantize(x, tf.reduce_min(x), tf.reduce_max(x), tf.quint8, "MIN_FIRST")
    return dict(zip(names, results, strict=True))


def quantized_network(x):
    results = []
    for padding in ("SAME", "VALID"):
        wide = raw.QuantizedConv2D(
            **quantized(x, "input", "min_input", "max_input"),
            **quantized(floats(3, 1, 3, 4, high=3), "filter", "min_filter", "max_filter"),
            strides=[1, 2, 2, 1],
            padding=padding,
        )
        given = dict(zip(("input", "input_min", "input_max"), wide, strict=True))
        low, high = raw.RequantizationRange(**given)
        narrow = raw.Requantize(**given, requested_output_min=low, requested_output_max=high / 2, out_type=tf.quint8)
        results += [wide, narrow, raw.QuantizeDownAndShrinkRange(**given, out_type=tf.quint8)]
    features = dict(zip(("features", "min_features", "max_features"), narrow, strict=True))
    return plain([*results, raw.QuantizedRelu(**features), raw.QuantizedRelu6(**features)])


def quantized_layers(x):
    pooled = quantized(x, "input", "min_input", "max_input")
    window = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}
    pair = quantized(x, "x", "min_x", "max_x") | quantized(floats(3, high=5), "y", "min_y", "max_y")
    parts = [quantized(each, "levels", "low", "high").values() for each in (x, x * 0.3 + 1)]
    levels, lows, highs = zip(*parts, strict=True)
    a, b = quantized(x[0, 0], "a", "min_a", "max_a"), quantized(floats(4, 3), "b", "min_b", "max_b")
    return plain(
        [
            raw.QuantizedAvgPool(**pooled, **window),
            raw.QuantizedMaxPool(**pooled, **window),
            raw.QuantizedAdd(**pair),
            raw.QuantizedAdd(**pair | quantized(np.float32(0.7), "y", "min_y", "max_y")),
            raw.QuantizedMul(**pair),
            raw.QuantizedMatMul(**a, **b, transpose_b=True),
            raw.QuantizedBiasAdd(**pooled, **quantized(floats(3), "bias", "min_bias", "max_bias"), out_type=tf.qint32),
            raw.QuantizedReshape(**quantized(x, "tensor", "input_min", "input_max"), shape=[-1, 6]),
            raw.QuantizedConcat(concat_dim=1, values=levels, input_mins=lows, input_maxes=highs),
        ]
    )


def quantized_pictures(x):
    operands = quantized(x, "t", "t_min", "t_max")
    for seed, name in enumerate(["m", "v", "beta", "gamma"]):
        operands |= quantized(floats(3, low=0.1 if name == "v" else -2, seed=seed), name, f"{name}_min", f"{name}_max")
    norms = [
        raw.QuantizedBatchNormWithGlobalNormalization(
            **operands, out_type=tf.qint32, variance_epsilon=0.01, scale_after_normalization=scales
        )
        for scales in (False, True)
    ]
    resized = [
        raw.QuantizedResizeBilinear(**quantized(x, "images", "min", "max"), size=[7, 3], **flags)
        for flags in GRIDS.values()
    ]
    return plain([norms, resized])


case("quantized-pictures", quantized_pictures, floats(1, 4, 5, 3))
case("quantized-network", quantized_network, floats(2, 6, 5, 3))
case("quantized-layers", quantized_layers, floats(2, 6, 5, 3))
