"""Tensors as text, in the way that `tf.strings.format` and `tf.print` show them."""

import re
from typing import Any

import numpy as np

from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import items

_ESCAPES = {b"\n": rb"\n", b"\r": rb"\r", b"\t": rb"\t", b'"': rb"\"", b"'": rb"\'", b"\\": rb"\\"}
_NEEDS_ESCAPE = re.compile(rb"""[\x00-\x1f\x7f"'\\]""")


@computes("StringFormat")
def format_tensors(parts: np.ndarray, *tensors: np.ndarray, most: int) -> bytes:
    """A tensor goes between each two `parts`. It shows `most` entries at each end of an axis, or all for -1."""
    first, *others = items(parts)
    return first + b"".join(_shown(tensor, most, 1) + part for tensor, part in zip(tensors, others, strict=True))


def _shown(array: np.ndarray, most: int, depth: int) -> bytes:
    if not array.ndim:
        return _element(array[()])
    count = len(array)
    indices: Any = [*range(most), None, *range(count - most, count)] if 0 <= 2 * most < count else range(count)
    gap = b"\n" * (array.ndim - 1) + b" " * depth if array.ndim > 1 else b" "
    return b"[%b]" % gap.join(b"..." if at is None else _shown(array[at, ...], most, depth + 1) for at in indices)


def _element(value: Any) -> bytes:
    if isinstance(value, bytes):
        return b'"%b"' % _NEEDS_ESCAPE.sub(lambda match: _ESCAPES.get(match[0]) or b"\\%03o" % match[0][0], value)
    if value.dtype.kind in "biu":
        return b"%d" % int(value)
    real, digits = (value, (15, 17)) if value.dtype == np.float64 else (np.float32(value), (6, 9))
    short, exact = (b"%.*g" % (count, real) for count in digits)
    return short if type(real)(float(short)) == real else exact
