"""The right class of each sample."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from graphkiln.errors import InputError

_MOST_CLASSES = 2**31


def read_labels(given: str | os.PathLike[str] | Iterable[int]) -> np.ndarray:
    """From a sequence, an `.npy`, or a text file with a number on each line."""
    name = f" {given}" if isinstance(given, str | os.PathLike) else ""
    try:
        if not isinstance(given, str | os.PathLike):
            labels = np.array(list(given))
        elif Path(given).suffix.lower() == ".npy":
            labels = np.asarray(np.load(given))
        else:
            labels = np.array(list(_numbers(Path(given).read_text("utf-8-sig"))))
        if labels.dtype.kind not in "iuf" or labels.size != len(labels):
            raise ValueError(f"they are {labels.dtype} of shape {list(labels.shape)}")
        if (wrong := labels[(labels != labels.round()) | (labels < 0) | (labels >= _MOST_CLASSES)]).size:
            raise ValueError(f"one is {wrong[0]}")
    except (OSError, ValueError, EOFError, TypeError) as error:
        cause = "the file is not UTF-8" if isinstance(error, UnicodeError) else getattr(error, "strerror", error)
        raise InputError(f"Cannot read the labels{name} as one class number for each sample: {cause}.") from None
    return labels.reshape(-1).astype(np.int64)


def _numbers(text: str) -> Iterator[float]:
    """As floats, which is how `np.savetxt` writes whole numbers."""
    for number, line in enumerate(text.splitlines(), 1):
        try:
            yield from [float(line)] if line.strip() else []
        except ValueError:
            raise ValueError(f"line {number} is {line[:40]!r}") from None
