"""Fourier transforms and the audio front end."""

from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import Dim, assume_rank, shape_of
from graphkiln.ops.complex_numbers import COMPLEX64
from graphkiln.ops.extents import stated_sizes
from graphkiln.ops.operands import FLOAT
from graphkiln.ops.registry import Op, lowers


@lowers(*(kind + rank for kind in ("FFT", "IFFT", "RFFT", "IRFFT") for rank in ("", "2D", "3D")))
def fourier(
    op: Op, x: Value, lengths: Value | None = None, *, Tcomplex: TfType = COMPLEX64, Treal: TfType = FLOAT
) -> Value:
    kind, _, rank = op.node.op.lower().partition("fft")
    axes, kind = list(range(-int(rank[:1] or 1), 0)), f"{kind}fft"
    shape: list[Dim | None] | None = None if (dims := shape_of(x)) is None else list(dims)
    if shape is not None and lengths is not None:
        shape[-len(axes) :] = stated = stated_sizes(lengths, len(axes))
        if kind == "rfft":
            shape[-1] = stated[-1] and stated[-1] // 2 + 1
    result = (Treal if kind == "irfft" else Tcomplex).numpy, None if shape is None else tuple(shape)
    return op.host("Fourier", [x] if lengths is None else [x, lengths], [result], kind=kind, axes=axes)[0]


@lowers("AudioSpectrogram")
def spectrogram(op: Op, audio: Value, *, window_size: int, stride: int, magnitude_squared: bool = False) -> Value:
    if window_size < 2 or stride < 1:
        raise ModelError(f"its window of {window_size} samples or its stride of {stride} is too small")
    samples, channels = assume_rank(audio, 2)
    length = 1 << (window_size - 1).bit_length()
    frames = max((samples - window_size) // stride + 1, 0) if isinstance(samples, int) else None
    attrs = {"window": window_size, "stride": stride, "length": length, "squared": int(magnitude_squared)}
    return op.host("AudioSpectrogram", [audio], [(FLOAT.numpy, (channels, frames, length // 2 + 1))], **attrs)[0]


@lowers("Mfcc")
def mfcc(
    op: Op,
    power: Value,
    sample_rate: Value,
    *,
    upper_frequency_limit: float = 4000.0,
    lower_frequency_limit: float = 20.0,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Value:
    low, high, bands, count = (
        lower_frequency_limit,
        upper_frequency_limit,
        filterbank_channel_count,
        dct_coefficient_count,
    )
    if not (0 <= low < high and 1 <= count <= bands):
        raise ModelError(f"{bands} bands from {low:g} to {high:g} Hz cannot give {count} coefficients")
    result = FLOAT.numpy, (*assume_rank(power, 3)[:2], count)
    return op.host("Mfcc", [power, sample_rate], [result], low=low, high=high, bands=bands, count=count)[0]
