"""Assertions, and the truth of a tensor."""

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.effects import ASSERT
from graphkiln.ir.host import runs

_LONGEST_TEXT = 500


class CheckError(InputError):
    """One of the model's own assertions has failed."""


@runs(ASSERT)
def assertion(condition: np.ndarray, *data: np.ndarray, summarize: int) -> bool:
    if not condition.all():
        raise CheckError(" ".join(_shown(array, summarize) for array in data).rstrip(". ") or "its condition is false")
    return True


def _shown(array: np.ndarray, most: int) -> str:
    items = array.flat[: max(most, 1) if most >= 0 else _LONGEST_TEXT]
    words = (item[:_LONGEST_TEXT].decode(errors="replace") if isinstance(item, bytes) else str(item) for item in items)
    text = " ".join(words) + (" ..." if len(items) < array.size else "")
    return f"[{text}]" if array.ndim else text


@runs("ToBool")
def truth(x: np.ndarray) -> bool:
    return bool(x.size if x.ndim else x.item())
