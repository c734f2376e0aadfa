"""Complex numbers, Fourier transforms and the audio front end."""

import numpy as np
import tensorflow as tf

from tests.ops.table import case, floats

raw = tf.raw_ops


def complexes(*shape, dtype=np.complex64, seed=0):
    return (floats(*shape, seed=seed) + 1j * floats(*shape, seed=seed + 1)).astype(dtype)


case(
    "complex-parts",
    lambda z, x: [tf.math.real(z), tf.math.imag(z), tf.math.angle(z), tf.abs(z), tf.math.conj(z), tf.complex(x, 2.0)],
    *(np.complex64([1 + 2j, -3, -1 - 1j, 0, 2j]), floats(3)),
)
case("complex-extremes", tf.abs, np.complex64([3e30 + 4e30j, complex(np.inf, 1), complex(np.inf, np.inf)]))
for dtype in (np.complex64, np.complex128):
    case(
        f"complex-arithmetic-{dtype.__name__}",
        lambda z, w: [
            *(z + w, z - w, z * w, z / w, -z, z**w, z * (2 - 1j), tf.square(z), tf.math.reciprocal(z), tf.sign(z)),
            *(tf.exp(z), tf.math.log(z), tf.sqrt(z), tf.math.rsqrt(z), tf.tanh(z), tf.sigmoid(z), tf.sin(z)),
            *(tf.asin(z), tf.acos(z), tf.atan(z), tf.asinh(z), tf.acosh(z), tf.atanh(z)),
            tf.math.divide_no_nan(z, w * [0, 1, 1]),
            tf.matmul(z, z, transpose_b=True),
            tf.matmul(z[None], z[None], adjoint_a=True),
            tf.equal(z, z[:1]),
            tf.not_equal(z, tf.math.conj(z)),
        ],
        *(complexes(2, 3, dtype=dtype), complexes(3, dtype=dtype, seed=2)),
    )
case(
    "complex-moves",
    lambda z, x: [
        tf.reshape(z, [-1, 2])[1:, None],
        tf.concat([z, tf.cast(x, z.dtype), tf.ones_like(z), tf.zeros([2, 3], z.dtype)], 0),
        tf.unstack(tf.pad(z, [[0, 0], [1, 0]], constant_values=1j), 2),
        tf.where(x > 0, z, 3j),
        tf.reduce_mean(tf.gather(z, [2, 0], axis=1), 0),
        tf.transpose(z, conjugate=True),
        tf.cast(z, tf.complex128),
        tf.cast(z, tf.float32),
        *(tf.shape(z), tf.math.segment_mean(z, [0, 0]), tf.one_hot([1], 2, z[0, 0], z[0, 1])),
        *(tf.einsum("ij,kj->ki", z, z * 1j), tf.einsum("ij->j", z), tf.linalg.diag(z[0]), tf.linalg.band_part(z, 0, 1)),
    ],
    *(complexes(2, 3), floats(2, 3)),
)

for rank in ("", "2d", "3d"):
    case(
        f"fourier{rank}",
        lambda z, x, rank=rank: [
            *(getattr(tf.signal, name + rank)(z) for name in ("fft", "ifft", "irfft")),
            getattr(tf.signal, f"rfft{rank}")(x),
            *(
                getattr(tf.signal, name + rank)(each, [2, 5, 5][-int(rank[:1] or 1) :])
                for name, each in [("rfft", x), ("irfft", z)]
            ),
        ],
        *(complexes(2, 3, 4, 5), floats(2, 3, 4, 6)),
    )
case("fourier-double", lambda x: tf.signal.irfft(tf.signal.rfft(x) * 1j), floats(2, 10, dtype=np.float64))
case("fourier-of-nothing", lambda x: tf.signal.rfft(x, [8]), floats(0, 8))
case(
    "short-time-fourier",
    lambda x: [
        tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(tf.abs(spectra := tf.signal.stft(x, 24, 8)) + 1)),
        tf.signal.inverse_stft(spectra, 24, 8),
    ],
    floats(2, 70),
    free=[[None, 70]],
)
case(
    "audio-front-end",
    lambda audio, rate: [
        power := raw.AudioSpectrogram(input=audio, window_size=200, stride=70, magnitude_squared=True),
        raw.AudioSpectrogram(input=audio, window_size=64, stride=100),
        raw.AudioSpectrogram(input=audio, window_size=1000, stride=1),
        raw.Mfcc(spectrogram=power, sample_rate=rate),
        raw.Mfcc(spectrogram=power * 0, sample_rate=rate),
        raw.Mfcc(
            spectrogram=power,
            sample_rate=8000,
            lower_frequency_limit=0,
            filterbank_channel_count=9,
            dct_coefficient_count=9,
        ),
    ],
    *(floats(500, 2), np.int32(16000)),
)
