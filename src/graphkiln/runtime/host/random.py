"""Random numbers: fresh ones, and the streams that TensorFlow's stateless ops make from a seed."""

import math

import ml_dtypes
import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes, runs
from graphkiln.runtime.host.arrays import check_size, scalar

_WORD = 0xFFFFFFFF
_MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
_KEY_STEPS = np.array([[0x9E3779B9], [0xBB67AE85]], np.uint64)
_SEEDING_KEY = np.array([0x02461E29_3EC8F720], np.uint64)


def _fresh() -> np.random.Generator:
    """One for each call, so that neither threads nor forked processes share a state."""
    return np.random.default_rng()


def _fractions(bits: np.ndarray, dtype_name: str) -> np.ndarray:
    """From as many of the low bits as the type holds, so that none is rounded up to 1."""
    steps = 2 ** int(ml_dtypes.finfo(dtype_name).nmant)
    return np.multiply(bits & (steps - 1), 1 / steps, dtype=np.float64 if dtype_name == "float64" else np.float32)


@runs("RandomUniform")
def uniform(shape: np.ndarray, *, dtype_name: str) -> np.ndarray:
    sizes, word = check_size(shape), np.dtype(np.int64 if dtype_name == "float64" else np.int32)
    count = math.prod(sizes)
    bits = _fresh().bit_generator.random_raw(-(-count * word.itemsize // 8)).view(word)
    return _fractions(bits[:count].reshape(sizes), dtype_name)


@runs("RandomUniformInt")
def integers(shape: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return _fresh().integers(scalar(low, "minval"), scalar(high, "maxval"), check_size(shape))


@runs("RandomStandardNormal")
def normal(shape: np.ndarray, *, dtype_name: str) -> np.ndarray:
    return _fresh().standard_normal(check_size(shape))


@runs("TruncatedNormal")
def truncated_normal(shape: np.ndarray, *, dtype_name: str) -> np.ndarray:
    values = normal(shape, dtype_name=dtype_name)
    while (far := np.abs(values) >= 2).any():
        values[far] = _fresh().standard_normal(far.sum())
    return values


@runs("RandomGamma")
def gamma(shape: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return _fresh().standard_gamma(alpha.astype(np.float64), check_size((*shape, *alpha.shape)))


@runs("RandomPoisson")
def poisson(shape: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return _fresh().poisson(rate.astype(np.float64), check_size((*shape, *rate.shape)))


@runs("RandomShuffle")
def shuffle(x: np.ndarray) -> np.ndarray:
    return _fresh().permutation(x) if x.ndim else x


@runs("Multinomial")
def multinomial(logits: np.ndarray, count: np.ndarray) -> np.ndarray:
    """A class whose logit is not finite is never drawn. A row with no other gives the number of classes."""
    draws = _fresh().random(check_size((len(logits), scalar(count, "number of samples"))))
    wide = np.where(np.isfinite(logits), logits.astype(np.float64), -np.inf)
    totals = np.exp(wide - wide.max(1, keepdims=True, initial=np.finfo(np.float64).min)).cumsum(1)
    chosen = [np.searchsorted(row, fractions * row[-1], "right") for row, fractions in zip(totals, draws, strict=True)]
    return np.reshape(chosen, draws.shape)


def _philox(key: np.ndarray, counter: np.ndarray, count: int) -> np.ndarray:
    """The first `count` 32-bit words of Philox-4x32-10 (Salmon and others, 2011)."""
    if key.shape != (1,) or counter.ndim != 1 or len(counter) < 2:
        raise InputError("it takes a key of one number and a counter of two")
    low = counter[0] + np.arange(-(-count // 4), dtype=np.uint64)
    high = counter[1] + (low < counter[0])
    words, keys = np.stack([low & _WORD, low >> 32, high & _WORD, high >> 32]), np.stack([key & _WORD, key >> 32])
    for _ in range(10):
        products = (words[::2] * _MULTIPLIERS)[::-1]
        words[::2], words[1::2] = (products >> 32) ^ words[1::2] ^ keys, products & _WORD
        keys = (keys + _KEY_STEPS) & _WORD
    return words.T.reshape(-1)[:count]


@computes("PhiloxKeyAndCounter")
def key_and_counter(seed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if seed.shape != (2,):
        raise InputError("its seed must be two numbers")
    key, upper = _philox(_SEEDING_KEY, seed.astype(np.int64).view(np.uint64), 4).astype("<u4").view("<u8")
    return np.array([key]), np.array([0, upper], np.uint64)


def _stream(key: np.ndarray, counter: np.ndarray, count: int, dtype_name: str) -> np.ndarray:
    """The bits for `count` numbers. One of 64 bits takes two words: the upper first in a double, else the lower."""
    if np.dtype(dtype_name).itemsize < 8:
        return _philox(key, counter, count)
    first, second = _philox(key, counter, 2 * count).reshape(-1, 2).T
    return first << 32 | second if dtype_name == "float64" else second << 32 | first


@computes("PhiloxUniform")
def stateless_uniform(shape: np.ndarray, key: np.ndarray, counter: np.ndarray, *, dtype_name: str) -> np.ndarray:
    return _fractions(_stream(key, counter, math.prod(check_size(shape)), dtype_name), dtype_name).reshape(shape)


@computes("PhiloxIntegers")
def stateless_integers(
    shape: np.ndarray, key: np.ndarray, counter: np.ndarray, *bounds: np.ndarray, dtype_name: str
) -> np.ndarray:
    bits = _stream(key, counter, math.prod(check_size(shape)), dtype_name)
    if bounds:
        low, high = scalar(bounds[0], "minval"), scalar(bounds[1], "maxval")
        if low >= high:
            raise InputError("its minval must be less than its maxval")
        bits = bits % np.uint64(high - low) + np.uint64(low % 2**64)
    return bits.astype(dtype_name).reshape(shape)


@computes("PhiloxNormal")
def stateless_normal(shape: np.ndarray, key: np.ndarray, counter: np.ndarray, *, dtype_name: str) -> np.ndarray:
    """By the Box-Muller transform, in pairs."""
    count, source = math.prod(check_size(shape)), "float64" if dtype_name == "float64" else "float32"
    first, second = _fractions(_stream(key, counter, count + count % 2, source), source).astype(float).reshape(-1, 2).T
    radius, angle = np.sqrt(-2 * np.log(np.maximum(first, 1e-7))), (2 * np.pi * second).astype(source)
    return np.stack([np.sin(angle) * radius, np.cos(angle) * radius], 1).reshape(-1)[:count].reshape(shape)
