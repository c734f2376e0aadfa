"""Colour spaces and adjustments. The last axis holds red, green and blue."""

import numpy as np
from onnx_ir import Value

from graphkiln.ir.values import dtype_of
from graphkiln.ops.registry import Op, lowers


@lowers("RGBToHSV")
def rgb_to_hsv(op: Op, x: Value) -> Value:
    hue, chroma, value = _hue_chroma_value(op, x)
    return op.Concat(hue, _saturation(op, chroma, value), value, axis=-1)


@lowers("HSVToRGB")
def hsv_to_rgb(op: Op, x: Value) -> Value:
    hue, saturation, value = _channels(op, x)
    return _rgb(op, hue, op.Mul(saturation, value), value)


@lowers("AdjustHue")
def adjust_hue(op: Op, x: Value, delta: Value) -> Value:
    hue, chroma, value = _hue_chroma_value(op, op.cast(x, np.float32))
    hue = op.Add(hue, delta)
    return op.cast(_rgb(op, op.Sub(hue, op.Floor(hue)), chroma, value), dtype_of(x))


@lowers("AdjustSaturation")
def adjust_saturation(op: Op, x: Value, scale: Value) -> Value:
    hue, chroma, value = _hue_chroma_value(op, op.cast(x, np.float32))
    saturation = op.Clip(op.Mul(_saturation(op, chroma, value), scale), 0, 1)
    return op.cast(_rgb(op, hue, op.Mul(saturation, value), value), dtype_of(x))


@lowers("AdjustContrastv2")
def adjust_contrast(op: Op, x: Value, factor: Value) -> Value:
    wide = op.cast(x, np.float32)
    mean = op.ReduceMean(wide, [-3, -2])
    return op.cast(op.Add(op.Mul(op.Sub(wide, mean), factor), mean), dtype_of(x))


def _channels(op: Op, x: Value) -> list[Value]:
    return list(op.emit("Split", [x, [1, 1, 1]], {"axis": -1}, outputs=3))


def _hue_chroma_value(op: Op, x: Value) -> tuple[Value, Value, Value]:
    red, green, blue = _channels(op, x)
    value = op.Max(op.Max(red, green), blue)
    chroma = op.Sub(value, op.Min(op.Min(red, green), blue))

    def sector(start: int, rising: Value, falling: Value) -> Value:
        return op.Div(op.Add(op.Div(op.Sub(rising, falling), chroma), start), 6)

    others = op.Where(op.Equal(green, value), sector(2, blue, red), sector(4, red, green))
    hue = op.Where(op.Greater(chroma, 0), op.Where(op.Equal(red, value), sector(0, green, blue), others), 0)
    return op.Where(op.Less(hue, 0), op.Add(hue, 1), hue), chroma, value


def _saturation(op: Op, chroma: Value, value: Value) -> Value:
    return op.Where(op.Greater(value, 0), op.Div(chroma, value), 0)


def _rgb(op: Op, hue: Value, chroma: Value, value: Value) -> Value:
    """Each channel falls short of `value` by a share of the chroma that depends on its distance from the hue."""
    distances = op.Abs(op.Sub(op.Mul(hue, 6), [3, 2, 4]))
    shortfalls = op.Clip(op.Add(op.Mul(distances, [-1, 1, 1]), [2, -1, -1]), 0, 1)
    return op.Sub(value, op.Mul(chroma, shortfalls))
