"""Joins requests into one run of an engine, and parts the answers again."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from graphkiln.errors import ModelError

Arrays = Mapping[str, np.ndarray]


def classify(inputs: Arrays) -> tuple[int, Hashable | None]:
    """A request's number of rows, and a key that it shares with those it can be joined to, if there can be any."""
    counts = set()
    # Nothing is ever padded, so the other dimensions must agree. So must scalars, to the bit.
    rest: list[tuple[str, Hashable]] = []
    for name, array in inputs.items():
        if shape := array.shape:
            counts.add(shape[0])
        rest.append((name, shape[1:] if shape else _bits(array)))
    return (counts.pop(), frozenset(rest)) if len(counts) == 1 and 0 not in counts else (1, None)


def _bits(scalar: np.ndarray) -> bytes:
    return scalar.item() if scalar.dtype == object else scalar.tobytes()


def byte_size(arrays: Arrays) -> int:
    return sum(sum(map(len, array.flat)) if array.dtype == object else array.nbytes for array in arrays.values())


def join(parts: Sequence[Arrays]) -> dict[str, np.ndarray]:
    return {
        name: np.concatenate([part[name] for part in parts]) if first.ndim else first
        for name, first in parts[0].items()
    }


def split(arrays: Arrays, counts: Sequence[int]) -> list[dict[str, np.ndarray]]:
    return [
        {name: array[start:end] if array.ndim else array for name, array in arrays.items()}
        for start, end in pairwise(accumulate(counts, initial=0))
    ]


def check_rows(outputs: Arrays, rows: int) -> Arrays:
    if stray := [name for name, array in outputs.items() if array.shape[:1] != (rows,)]:
        raise ModelError(f"Output {stray[0]!r} does not have one row for each row of the inputs.")
    return outputs


def run_in_pieces(run: Callable[[Arrays], Arrays], inputs: Arrays, rows: int, piece_rows: int) -> Arrays:
    counts = [min(piece_rows, rows - start) for start in range(0, rows, piece_rows)]
    return join([check_rows(run(piece), count) for piece, count in zip(split(inputs, counts), counts, strict=True)])
