"""Decoding files and records: images, WAV, base64, raw bytes and CSV."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import constant_of, dtype_of, shape_of
from graphkiln.ops.hosting import extended, hosted, mapped, raw, text
from graphkiln.ops.operands import INT32, UINT8
from graphkiln.ops.registry import Op, lowers
from graphkiln.signature import STRING, type_name

Channels = Literal[0, 1, 3, 4]

_INTERCHANGEABLE = "JPEG PNG GIF WebP"
_RANKS = {"only": 3, "first": 3, "all": 4}


def _image(
    op: Op, inputs: Sequence[Value], formats: str, frames: str, channels: int, dtype: TfType = UINT8, **options: Any
) -> Value:
    shape = (*[None] * (_RANKS[frames] - 1), channels or None) if frames in _RANKS else None
    if len(inputs) > 1 and (window := constant_of(inputs[1])) is not None and window.shape == (4,):
        shape = (*window[2:].clip(0).tolist(), channels or None)
    options |= {"formats": formats, "frames": frames, "channels": channels, "dtype": dtype.numpy.name}
    return hosted(op, "DecodeImage", inputs, dtype.numpy, shape, **options)


@lowers("DecodeJpeg", "DecodeAndCropJpeg")
def decode_jpeg(
    op: Op,
    *inputs: Value,
    channels: Channels = 0,
    ratio: Literal[1, 2, 4, 8] = 1,
    fancy_upscaling: bool = True,
    try_recover_truncated: bool = False,
    acceptable_fraction: float = 1.0,
    dct_method: Literal["", "INTEGER_FAST", "INTEGER_ACCURATE"] = "",
) -> Value:
    """A truncated file is filled out in full or else refused, so `acceptable_fraction` has nothing to judge."""
    options: dict[str, Any] = {"ratio": ratio, "fancy": fancy_upscaling, "recover": try_recover_truncated}
    formats = _INTERCHANGEABLE if len(inputs) == 1 else "JPEG"
    return _image(op, inputs, formats, "only", channels, accurate=dct_method == "INTEGER_ACCURATE", **options)


@lowers("DecodePng")
def decode_png(op: Op, contents: Value, *, channels: Channels = 0, dtype: TfType = UINT8) -> Value:
    return _image(op, [contents], _INTERCHANGEABLE, "only", channels, dtype)


@lowers("DecodeGif")
def decode_gif(op: Op, contents: Value) -> Value:
    return _image(op, [contents], _INTERCHANGEABLE, "all", 3)


@lowers("DecodeWebP")
def decode_webp(op: Op, contents: Value, *, channels: Channels = 0, dtype: TfType = UINT8) -> Value:
    return _image(op, [contents], "WebP", "all", channels, dtype)


@lowers("DecodeBmp")
def decode_bmp(op: Op, contents: Value, *, channels: Channels = 0) -> Value:
    return _image(op, [contents], "BMP", "only", channels)


@lowers("DecodeImage")
def decode_image(
    op: Op, contents: Value, *, channels: Channels = 0, dtype: TfType = UINT8, expand_animations: bool = True
) -> Value:
    return _image(op, [contents], f"{_INTERCHANGEABLE} BMP", "any" if expand_animations else "first", channels, dtype)


@lowers("ExtractJpegShape")
def jpeg_shape(op: Op, contents: Value, *, output_type: TfType = INT32) -> Value:
    return hosted(op, "JpegShape", [contents], output_type.numpy, (3,))


@lowers("EncodePng")
def encode_png(op: Op, pixels: Value, *, compression: int = -1) -> Value:
    if dtype_of(pixels) != np.uint8:
        raise UnsupportedError("only 8-bit images are supported")
    shape = shape_of(pixels)
    return hosted(op, "EncodePng", [pixels], STRING, shape and shape[:-3], level=compression)


@lowers("EncodeJpeg")
def encode_jpeg(
    op: Op,
    pixels: Value,
    *,
    format: Literal["", "grayscale", "rgb"] = "",
    quality: int = 95,
    progressive: bool = False,
    optimize_size: bool = False,
    chroma_downsampling: bool = True,
    density_unit: Literal["in"] = "in",
    x_density: int = 300,
    y_density: int = 300,
    xmp_metadata: Literal[""] = "",
) -> Value:
    options = {"progressive": progressive, "optimize": optimize_size, "subsample": chroma_downsampling}
    channels, dpi = {"": 0, "grayscale": 1, "rgb": 3}[format], [x_density, y_density]
    return hosted(op, "EncodeJpeg", [pixels], STRING, (), channels=channels, quality=quality, dpi=dpi, **options)


@lowers("DecodeWav")
def decode_wav(op: Op, contents: Value, *, desired_channels: int = -1, desired_samples: int = -1) -> Sequence[Value]:
    shape = tuple(None if size < 0 else size for size in (desired_samples, desired_channels))
    types = [(np.dtype(np.float32), shape), (INT32.numpy, ())]
    return op.host("DecodeWav", [contents], types, channels=desired_channels, samples=desired_samples)


@lowers("EncodeWav")
def encode_wav(op: Op, audio: Value, sample_rate: Value) -> Value:
    return hosted(op, "EncodeWav", [audio, sample_rate], STRING, ())


@lowers("EncodeBase64")
def encode_base64(op: Op, x: Value, *, pad: bool = False) -> Value:
    return mapped(op, "EncodeBase64", [x], pad=pad)


@lowers("DecodeBase64")
def decode_base64(op: Op, x: Value) -> Value:
    return mapped(op, "DecodeBase64", [x])


@lowers("DecodeRaw", "DecodePaddedRaw")
def decode_raw(op: Op, x: Value, *fixed_length: Value, out_type: TfType, little_endian: bool = True) -> Value:
    length = constant_of(fixed_length[0]) if fixed_length else None
    count = length.item() // out_type.numpy.itemsize if length is not None and length.size == 1 else None
    options = {"dtype": out_type.numpy.name, "little_endian": little_endian}
    return hosted(op, "DecodeRaw", [x, *fixed_length], out_type.numpy, extended(shape_of(x), count), **options)


@lowers("DecodeCompressed")
def decompress(op: Op, x: Value, *, compression_type: Literal["", "ZLIB", "GZIP"] = "") -> Value:
    return mapped(op, "Decompress", [x], gzip=compression_type == "GZIP") if compression_type else x


@lowers("ParseTensor")
def parse_tensor(op: Op, serialized: Value, *, out_type: TfType) -> Value:
    return hosted(op, "ParseTensor", [serialized], out_type.numpy, None, dtype=type_name(out_type.numpy))


@lowers("SerializeTensor")
def serialize_tensor(op: Op, x: Value) -> Value:
    if op.node.attrs["T"].name.startswith("q"):
        raise UnsupportedError("quantised tensors are not supported")
    return hosted(op, "SerializeTensor", [x], STRING, ())


@lowers("DecodeCSV")
def decode_csv(
    op: Op,
    records: Value,
    *defaults: Value,
    OUT_TYPE: tuple[TfType, ...],
    field_delim: str = ",",
    use_quote_delim: bool = True,
    na_value: str = "",
    select_cols: tuple[int, ...] = (),
) -> Sequence[Value]:
    if len(raw(field_delim)) != 1:
        raise ModelError("its delimiter must be one byte")
    inputs = [records, text(op, [field_delim, na_value]), op.constant(select_cols, np.int64), *defaults]
    types = [(dtype_of(default), shape_of(records)) for default in defaults]
    return op.host("DecodeCsv", inputs, types, quotes=use_quote_delim)
