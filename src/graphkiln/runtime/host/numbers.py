"""Numbers to text and back, as C's library does it."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import orjson

from graphkiln.errors import InputError
from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import each, items, quoted
from graphkiln.signature import STRING

_INTEGER = re.compile(rb"\s*([+-]?)0*(\d{1,20})\s*")
_DECIMAL = re.compile(rb"\s*[+-]?((\d++\.?\d*+|\.\d++)(e[+-]?\d++)?|inf|infinity|nan)\s*", re.IGNORECASE)
_HEXADECIMAL = re.compile(rb"\s*[+-]?0x([\da-f]++\.?[\da-f]*+|\.[\da-f]++)(p[+-]?\d{1,3})?\s*", re.IGNORECASE)
_BITS_BELOW_FLOAT32 = 29


def parser(dtype: np.dtype) -> Callable[[bytes], Any]:
    """Reads one value of this type. Python's own readers take more, such as `1_000`."""
    if dtype == STRING:
        return bytes

    def refusal(text: bytes) -> InputError:
        return InputError(f"{quoted(text)} is not a valid {dtype.name}")

    def real(text: bytes) -> float:
        if _DECIMAL.fullmatch(text):
            return float(text) if dtype == np.float64 else _as_float32(text)
        if _HEXADECIMAL.fullmatch(text):
            return float.fromhex(text.decode())
        raise refusal(text)

    if dtype.kind == "f":
        return real
    allowed = range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)

    def whole(text: bytes) -> int:
        if not (match := _INTEGER.fullmatch(text)) or (number := int(match[1] + match[2])) not in allowed:
            raise refusal(text)
        return number

    return whole


def _as_float32(text: bytes) -> float:
    """A number that rounds to the float32 nearest `text`, even where the nearest float64 lies half-way between two."""
    number = float(text)
    if not math.isfinite(number) or math.frexp(number)[0] * 2**53 % 2**_BITS_BELOW_FLOAT32 != 2**28:
        return number
    exact = Fraction(text.decode().strip())
    return number if exact == number else math.nextafter(number, math.inf if exact > number else -math.inf)


def _plain_numbers(texts: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """All at once, if they hold only characters that Python reads as C does. Anything odd is left to `parser`."""
    if b"".join(items(texts)).translate(None, b"0123456789+-.eE"):
        return None
    try:
        if dtype.kind != "f":
            return texts.astype(dtype)
        wide = texts.astype(np.float64)
    except (ValueError, OverflowError):
        return None
    is_half_way = wide.view(np.int64) % 2**_BITS_BELOW_FLOAT32 == 2 ** (_BITS_BELOW_FLOAT32 - 1)
    return None if dtype == np.float32 and is_half_way.any() else wide.astype(dtype)


@computes("StringToNumber")
def string_to_number(text: np.ndarray, *, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        plain = _plain_numbers(text, np.dtype(dtype))
        return each(parser(np.dtype(dtype)), text, dtype) if plain is None else plain


@computes("AsString")
def as_string(x: np.ndarray, *, form: str) -> np.ndarray:
    """`form` is a format for `%`."""
    finite = form.encode()
    if x.dtype == bool:
        return each(lambda value: b"true" if value else b"false", x)
    if form == "%d":  # which is how JSON writes integers, in a third of the time
        return np.fromiter(orjson.dumps(items(x))[1:-1].split(b","), STRING, x.size).reshape(x.shape)
    if x.dtype.kind in "iuO":
        return each(finite.__mod__, x)
    spaced = finite.replace(b"%0", b"%")  # C puts no zeros before inf and nan

    def real(value: float) -> bytes:
        if math.isnan(value) and math.copysign(1, value) < 0:
            return (spaced % -math.inf).replace(b"inf", b"nan")
        return (finite if math.isfinite(value) else spaced) % value

    if x.dtype.kind == "c":
        return each(lambda value: b"(%b,%b)" % (real(value.real), real(value.imag)), x)
    return each(real, x.astype(np.float64))
