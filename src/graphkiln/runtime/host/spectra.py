"""Complex numbers, Fourier transforms and the audio front end. NumPy's transforms outrun ONNX Runtime's many times."""

import functools
from collections.abc import Sequence

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes

_QUIETEST_BAND = 1e-12


@computes("Complex")
def join(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    """Not `real + 1j * imaginary`, which turns an infinite part into NaN."""
    result = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.result_type(real, np.complex64))
    result.real, result.imag = real, imaginary
    return result


@computes("ComplexParts")
def split(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return z.real.copy(), z.imag.copy()


@computes("ComplexFunction")
def apply(*operands: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        return _FUNCTIONS[name](*operands)


_FUNCTIONS = {
    **{name: getattr(np, name.lower()) for name in "Cos Cosh Log Log1p Expm1 Sin Sinh Sqrt Tan Tanh".split()},
    **{name: getattr(np, name.lower()) for name in "Acos Acosh Asin Asinh Atan Atanh".split()},
    "Pow": np.power,
    "Rsqrt": lambda z: 1 / np.sqrt(z),
    "Sigmoid": lambda z: 1 / (1 + np.exp(-z)),
}


@computes("Fourier")
def fourier(x: np.ndarray, lengths: np.ndarray | None = None, *, kind: str, axes: Sequence[int]) -> np.ndarray:
    """Longer axes are cut to `lengths`. Unlike NumPy, TensorFlow pads none."""
    if x.ndim < len(axes):
        raise InputError(f"its input must have at least {len(axes)} dimensions")
    sizes = [x.shape[axis] for axis in axes]
    wanted = sizes if lengths is None else lengths.tolist()
    spectrum = [*wanted[:-1], wanted[-1] and wanted[-1] // 2 + 1]
    taken, given = {"rfft": (wanted, spectrum), "irfft": (spectrum, wanted)}.get(kind, (wanted, wanted))
    if any(0 < size < least or least < 0 for size, least in zip(sizes, taken, strict=True)):
        raise InputError(f"its input of shape {list(x.shape)} is too short for a transform of {wanted}")
    if not x.size or not all(wanted):
        shape = np.array(x.shape)
        shape[list(axes)] = given
        return np.zeros(shape)
    return getattr(np.fft, f"{kind}n")(x, wanted, axes)


@computes("AudioSpectrogram")
def spectrogram(audio: np.ndarray, *, window: int, stride: int, length: int, squared: int) -> np.ndarray:
    """From [samples, channels] to [channels, frames, frequencies]."""
    samples, channels = audio.shape
    if samples < window:
        return np.zeros((channels, 0, length // 2 + 1))
    frames = np.lib.stride_tricks.sliding_window_view(audio.T, window, axis=1)[:, ::stride]
    spectra = np.fft.rfft(frames * _hann(window), length)
    power = spectra.real**2 + spectra.imag**2
    return power if squared else np.sqrt(power)


@functools.lru_cache(maxsize=16)
def _hann(size: int) -> np.ndarray:
    return np.hanning(size + 1)[:-1]


@computes("Mfcc")
def mfcc(power: np.ndarray, rate: np.ndarray, *, low: float, high: float, bands: int, count: int) -> np.ndarray:
    energies = _frame_by_frame(
        np.sqrt(power, dtype=np.float64), _mel_filters(power.shape[2], int(rate), low, high, bands)
    )
    return _frame_by_frame(np.log(np.maximum(energies, _QUIETEST_BAND)), _cosines(bands, count))


def _frame_by_frame(frames: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """One large product would wake BLAS's threads, which then spin on the cores that the next segment needs."""
    return (frames[..., None, :] @ matrix)[..., 0, :]


@functools.lru_cache(maxsize=16)
def _cosines(bands: int, count: int) -> np.ndarray:
    return np.cos(np.outer(np.arange(bands) + 0.5, np.arange(count)) * np.pi / bands) * np.sqrt(2 / bands)


@functools.lru_cache(maxsize=16)
def _mel_filters(bins: int, rate: int, low: float, high: float, bands: int) -> np.ndarray:
    """Triangles, evenly spaced on the mel scale, as [frequencies, bands]."""
    if bins < 2 or rate <= 0:
        raise InputError(f"it needs at least 2 frequencies and a positive sample rate, not {bins} and {rate}")
    hertz = 0.5 * rate / (bins - 1)
    first, last = int(1.5 + low / hertz), int(high / hertz)
    if last >= bins:
        raise InputError(f"its upper limit of {high:g} Hz needs a sample rate above {rate}")
    edges, spacing = np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2, retstep=True)
    filters = 1 - np.abs(np.log1p(np.arange(bins) * hertz / 700)[:, None] - edges[1:-1]) / spacing
    filters[:first] = filters[last + 1 :] = 0
    return filters.clip(min=0)
