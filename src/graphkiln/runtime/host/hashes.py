"""Hashes of strings, and crosses of features. A model's weights are indexed by these, so every bit counts."""

import math
import struct
from collections.abc import Callable, Sequence

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import as_sparse, check_rank, check_size, each, items, places, scalar, strings
from graphkiln.signature import STRING

_MULTIPLIER = 0xC6A4A7935BD1E995  # MurmurHash64A's
_SHIFT = 47
_SEED = 0xDECAFCAFFE
_MASK = 2**64 - 1


def _hasher(method: str, key: np.ndarray | None = None) -> Callable[[bytes], int]:
    if method == "murmur":
        return _murmur
    if method == "farm":
        from farmhash import Fingerprint64

        return Fingerprint64
    from siphash24 import siphash24

    assert key is not None
    secret = key.astype("<i8").reshape(2).tobytes()
    return lambda text: int.from_bytes(siphash24(text, key=secret).digest(), "little")


def _murmur(text: bytes) -> int:
    state = _SEED ^ len(text) * _MULTIPLIER & _MASK
    for word in struct.unpack_from(f"<{len(text) // 8}Q", text):
        state = (state ^ _shift_mix(word * _MULTIPLIER & _MASK) * _MULTIPLIER) * _MULTIPLIER & _MASK
    if tail := text[len(text) // 8 * 8 :]:
        state = (state ^ int.from_bytes(tail, "little")) * _MULTIPLIER & _MASK
    return _shift_mix(_shift_mix(state) * _MULTIPLIER & _MASK)


def _shift_mix(number: int) -> int:
    return number ^ number >> _SHIFT


def _combined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """TensorFlow's FingerprintCat64, on uint64."""
    second = second * _MULTIPLIER
    mixed = (first ^ _MULTIPLIER ^ (second ^ second >> _SHIFT) * _MULTIPLIER) * _MULTIPLIER
    mixed = (mixed ^ mixed >> _SHIFT) * _MULTIPLIER
    return mixed ^ mixed >> _SHIFT


@computes("HashBucket")
def hash_bucket(x: np.ndarray, key: np.ndarray | None = None, *, method: str, buckets: int) -> np.ndarray:
    hash_of = _hasher(method, key)
    return each(lambda text: hash_of(text) % buckets, x, np.int64)


@computes("Fingerprint")
def fingerprint(x: np.ndarray, method: np.ndarray) -> np.ndarray:
    if scalar(method, "method") != b"farmhash64":
        raise InputError("its method must be 'farmhash64'")
    hash_of, rows = _hasher("farm"), x.reshape(x.shape[0], math.prod(x.shape[1:]))
    hashes = each(hash_of, rows, "<u8") if x.dtype == STRING else rows
    if x.dtype != STRING or rows.shape[1] != 1:
        hashes = np.array([hash_of(row.tobytes()) for row in hashes], "<u8")
    return hashes.reshape(-1, 1).view(np.uint8)


@computes("RowLengths")
def row_lengths(indices: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Of a sparse matrix."""
    check_rank(indices, 2, "indices")
    rows, (count,) = indices[:, 0], check_size(shape[:1])
    if (np.diff(rows) < 0).any() or ((rows < 0) | (rows >= count)).any():
        raise InputError(f"the rows of its sparse input must be in order, and from 0 to {count - 1}")
    return np.bincount(rows, minlength=count)


# Each of these takes its columns as pairs: the values of all rows, and the length of each row.


@computes("CrossStrings")
def cross_strings(separator: np.ndarray, *columns: np.ndarray) -> tuple[np.ndarray, ...]:
    texts = [each(b"%d".__mod__, values) if values.dtype != STRING else values for values in columns[::2]]
    lengths, chosen = _product(texts, columns[1::2])
    crosses = strings(map(scalar(separator, "separator").join, zip(*map(items, chosen), strict=True)))
    return *as_sparse(lengths, crosses), lengths


@computes("CrossHashes")
def cross_hashes(*columns: np.ndarray, buckets: int, seed: int) -> tuple[np.ndarray, ...]:
    lengths, chosen = _product([_hashed(values, _hasher("farm")) for values in columns[::2]], columns[1::2])
    return _in_buckets(lengths, [np.full(1, seed & _MASK, np.uint64), *chosen], buckets)


@computes("CrossKeyedHashes")
def cross_keyed_hashes(
    buckets: np.ndarray, strong: np.ndarray, key: np.ndarray, *columns: np.ndarray, sparse: int
) -> tuple[np.ndarray, ...]:
    """The first `sparse` columns came from sparse tensors."""
    hash_of, features = _hasher("sip" if strong.item() else "farm", key), list(columns[::2])
    for index, values in enumerate(features):
        if values.dtype != STRING and index < sparse:  # TensorFlow hashes the lower four bytes of these
            features[index] = each(lambda number: (number % 2**32).to_bytes(4, "little"), values)
        elif values.dtype != STRING and strong.item():
            raise InputError("a strong hash of dense integers is not defined")
    lengths, chosen = _product([_hashed(values, hash_of) for values in features], columns[1::2])
    return _in_buckets(lengths, chosen, buckets.item())


def _hashed(values: np.ndarray, hash_of: Callable[[bytes], int]) -> np.ndarray:
    return each(hash_of, values, np.uint64) if values.dtype == STRING else values.astype(np.uint64)


def _in_buckets(lengths: np.ndarray, hashes: Sequence[np.ndarray], buckets: int) -> tuple[np.ndarray, ...]:
    total = hashes[0]
    for column in hashes[1:]:
        total = _combined(total, column)
    return *as_sparse(lengths, total % (buckets if buckets > 0 else 2**63 - 1)), lengths


def _product(columns: Sequence[np.ndarray], lengths: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Every way to take one value from each column, row by row, with the last column running fastest."""
    if len({len(each) for each in lengths}) > 1:
        raise InputError(f"its inputs must have as many rows as each other, but have {[len(n) for n in lengths]}")
    if any((own < 0).any() or own.sum() != values.size for values, own in zip(columns, lengths, strict=True)):
        raise InputError("the rows of its inputs do not add up to their values")
    check_size([np.prod(lengths, 0, np.float64).sum()])
    counts = np.prod(lengths, 0, np.int64)
    (rows, rest), chosen = places(counts), []
    for values, own in zip(reversed(columns), reversed(lengths), strict=True):
        rest, place = np.divmod(rest, own[rows])
        chosen.append(values.reshape(-1)[(own.cumsum() - own)[rows] + place])
    return counts, chosen[::-1]
