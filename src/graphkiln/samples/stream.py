"""Samples as a stream that can be read again and again, in batches of any size."""

import itertools
import pickle
import random
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from graphkiln.errors import InputError
from graphkiln.signature import STRING, Signature, TensorSpec

Arrays = dict[str, np.ndarray]
Half = Literal["calibration", "held out"]

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    inputs: Arrays
    numbers: Sequence[int]
    """The place of each of its rows among all the samples."""


class Placed(dict[str, Any]):
    """A call that knows its file or line, for messages."""

    def __init__(self, call: Mapping[str, Any], place: object) -> None:
        super().__init__(call)
        self.place = place


class Samples:
    def __init__(self, read: Callable[[], Iterable[Mapping[str, Any]]], signature: Signature, name: str) -> None:
        self._read, self._signature, self.name = read, signature, name
        self.in_rows = False
        """Whether each row of a call is a sample. If not, the first dimension may be time, and a call stays whole."""

    def calls(self) -> Iterator[Arrays]:
        """In the sizes that they came in, so the arrays may be large views of a file."""
        given = None
        for given in self._read():
            for call in _pieces(given, self._signature.inputs):
                try:
                    arrays = self._signature.arrange(call)
                except InputError as error:
                    place = given.place if isinstance(given, Placed) else self.name
                    raise InputError(f"The samples in {place} do not fit the model. {error}") from None
                yield dict(zip(self._signature.inputs, arrays, strict=True))
        if given is None:
            raise InputError(f"There are no samples in {self.name}.")

    def batches(self, sizes: Iterable[int], half: Half | None = None) -> Iterator[Batch]:
        """Of `sizes` rows, where neighbours have the same shapes. The last size repeats."""
        sizes, pending = iter(sizes), list[Batch]()
        size = next(sizes)
        for sample in self._singles() if half is None else _half(self._singles(), half):
            if pending and (len(pending) == size or not self._can_join(pending[0].inputs, sample.inputs)):
                yield self._joined(pending)
                pending, size = [], next(sizes, size)
            pending.append(sample)
        if pending:
            yield self._joined(pending)

    def _singles(self) -> Iterator[Batch]:
        number = 0
        for call in self.calls():
            rows = {name: call[name] for name in row_inputs(self._signature.inputs, call)}
            if self.in_rows and len(counts := set(map(len, rows.values()))) == 1 and 0 not in counts:
                for row in range(counts.pop()):
                    yield Batch(call | {name: array[row : row + 1] for name, array in rows.items()}, [number])
                    number += 1
            else:
                count = 1 if rows else next((len(array) for array in call.values() if array.ndim), 1)
                yield Batch(call, range(number, number + count))
                number += count

    def _can_join(self, first: Arrays, second: Arrays) -> bool:
        if not self.in_rows or any(first[name].shape != second[name].shape for name in first):
            return False
        rows = row_inputs(self._signature.inputs, first)
        return all(len(first[name]) == 1 if name in rows else (first[name] == second[name]).all() for name in first)

    def _joined(self, samples: Sequence[Batch]) -> Batch:
        first = samples[0].inputs
        rows = row_inputs(self._signature.inputs, first) if self.in_rows else []
        inputs = first | {name: np.concatenate([each.inputs[name] for each in samples]) for name in rows}
        return Batch(inputs, [number for each in samples for number in each.numbers])


def row_inputs(specs: Mapping[str, TensorSpec], call: Arrays) -> list[str]:
    """The inputs whose first dimension is free. The others are shared by all rows."""
    return [name for name, spec in specs.items() if call[name].ndim and (spec.shape is None or spec.shape[0] is None)]


def with_rows(specs: Mapping[str, TensorSpec], call: Arrays, rows: Iterable[int]) -> Arrays:
    """The call with these of its rows, counted round and round."""
    rows = list(rows)
    return call | {name: call[name].take(rows, 0, mode="wrap") for name in row_inputs(specs, call)}


def _pieces(given: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> Iterator[Mapping[str, Any]]:
    """Several calls, for a model with no free batch: the arrays have one axis more than it takes, or more rows."""
    stacks = {}
    for name, value in given.items():
        spec = specs.get(name)
        if spec is None or spec.shape is None or spec.shape[:1] == (None,):
            continue
        array = value if isinstance(value, np.ndarray) else _shaped(value, spec)
        if not array.size or not array.ndim or spec.admits(array.shape):
            continue
        if spec.admits(array.shape[1:]):
            stacks[name] = [array[index, ...] for index in range(len(array))]
        elif spec.shape and (rows := spec.shape[0]) and not len(array) % rows and spec.admits((rows, *array.shape[1:])):
            stacks[name] = np.split(array, len(array) // rows)
        if name in stacks and array is not value:
            stacks[name] = [piece.tolist() for piece in stacks[name]]  # Python's numbers take the model's type
    if len(set(map(len, stacks.values()))) != 1:
        yield given
        return
    for pieces in zip(*stacks.values(), strict=True):
        yield {**given, **dict(zip(stacks, pieces, strict=True))}


def _shaped(value: Any, spec: TensorSpec) -> np.ndarray:
    try:
        return np.asarray(value, STRING if spec.dtype == STRING else None)
    except ValueError:
        return np.empty(0)  # the signature says what is wrong with it


def _half(samples: Iterator[Batch], half: Half) -> Iterator[Batch]:
    """One of each pair, by a seeded toss, so that neither sorted nor alternating samples bias a half."""
    toss = random.Random(0)
    while pair := list(itertools.islice(samples, 2)):
        if len(pair) == 2:
            yield pair[toss.getrandbits(1) ^ (half == "calibration")]
        elif half == "held out":
            yield pair[0]


class Spool(Generic[T]):
    """A list that is kept in a nameless temporary file, which only this process writes."""

    def __init__(self, items: Iterable[T]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = []
        for item in items:
            self._offsets.append(self._file.tell())
            pickle.dump(item, self._file)

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[T]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield pickle.load(self._file)
