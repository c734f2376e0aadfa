"""WAV files of 16-bit PCM. The `wave` module takes a truncated file for a shorter one."""

import struct
from collections.abc import Iterator

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import check_rank, filled, scalar
from graphkiln.signature import zero

_FORMAT = struct.Struct("<HHIIHH")
_PCM = 1
_FULL_SCALE = 2**15


@computes("DecodeWav")
def decode_wav(contents: np.ndarray, *, channels: int, samples: int) -> tuple[np.ndarray, int]:
    """A count of -1 stands for the file's own."""
    chunks = dict(_chunks(scalar(contents, "input")))
    if len(chunks.get(b"fmt ", b"")) < _FORMAT.size or b"data" not in chunks:
        raise InputError("the WAV file lacks its format or its samples")
    coding, stored, rate, _, frame_size, bits = _FORMAT.unpack_from(chunks[b"fmt "])
    if (coding, bits) != (_PCM, 16) or not stored or frame_size != 2 * stored:
        raise InputError(f"the WAV file must hold 16-bit PCM, but has format {coding} with {bits} bits a sample")
    data = chunks[b"data"]
    frames = np.frombuffer(data, "<i2", len(data) // frame_size * stored).reshape(-1, stored)
    audio = filled([len(frames) if samples < 0 else samples, stored if channels < 0 else channels], zero(np.float32))
    scaled = frames[: len(audio), : audio.shape[1]] * np.float32(1 / _FULL_SCALE)
    audio[: len(frames), :stored] = scaled
    if audio.shape[1] > stored:  # the last channel fills any more
        audio[: len(frames), stored:] = scaled[:, -1:]
    return audio, rate


@computes("EncodeWav")
def encode_wav(audio: np.ndarray, sample_rate: np.ndarray) -> bytes:
    check_rank(audio, 2, "audio")
    rate, channels = scalar(sample_rate, "sample rate"), audio.shape[1]
    if not 0 < channels < 2**15 or not 0 < 2 * channels * rate < 2**32:
        raise InputError(f"a WAV file cannot hold {channels} channels at {rate} samples a second")
    scaled = audio.astype(np.float64) * _FULL_SCALE
    data = np.trunc(scaled + np.copysign(0.5, scaled)).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype("<i2").tobytes()
    layout = _FORMAT.pack(_PCM, channels, rate, 2 * channels * rate, 2 * channels, 16)
    return _chunk(b"RIFF", b"WAVE" + _chunk(b"fmt ", layout) + _chunk(b"data", data))


def _chunk(name: bytes, content: bytes) -> bytes:
    return name + len(content).to_bytes(4, "little") + content


def _chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Up to the samples."""
    if (data[:4], data[8:12]) != (b"RIFF", b"WAVE"):
        raise InputError("its input must be the bytes of a WAV file")
    at, name = 12, b""
    while at < len(data) and name != b"data":
        name, size = data[at : at + 4], int.from_bytes(data[at + 4 : at + 8], "little")
        if at + 8 + size > len(data):
            raise InputError("the WAV file is truncated")
        yield name, data[at + 8 : at + 8 + size]
        at += 8 + size + size % 2
