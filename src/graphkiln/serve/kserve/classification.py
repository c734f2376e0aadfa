"""Triton's classification extension: an output's best scores, as text."""

import math
from collections.abc import Sequence

import numpy as np

from graphkiln.errors import InputError
from graphkiln.signature import STRING, type_name


def top_classes(name: str, scores: np.ndarray, count: int, labels: Sequence[str], batched: bool) -> np.ndarray:
    """`score:index:label` for the `count` best elements of each row, best first. With no batch there is one row."""
    if scores.dtype in (STRING, bool):
        raise InputError(f"Output {name!r} has type {type_name(scores.dtype)}, which cannot be classified.")
    rows = scores.reshape(len(scores) if batched else 1, math.prod(scores.shape[batched:]))
    best = np.argsort(-rows.astype(np.float64), kind="stable")[:, :count]
    classes = np.empty(best.shape, STRING)
    for row, rank in np.ndindex(*best.shape):
        index = int(best[row, rank])
        score = rows[row, index]
        text = f"{score}:{index}" if scores.dtype.kind in "iu" else f"{float(score):.6f}:{index}"
        if index < len(labels) and labels[index]:
            text += f":{labels[index]}"
        classes[row, rank] = text.encode()
    return classes if batched else classes[0]
