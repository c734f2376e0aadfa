"""Parse tf.Example and tf.SequenceExample. Protobuf's own parser refuses input nested over 100 deep."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from graphkiln.errors import InputError
from graphkiln.formats.schemas import Schema
from graphkiln.runtime.host.arrays import as_sparse, filled, items, places, splits_of, zero
from graphkiln.runtime.host.runner import runs
from graphkiln.signature import STRING

_DTYPES = {"bytes_list": STRING, "float_list": np.dtype(np.float32), "int64_list": np.dtype(np.int64)}

Arrays = Sequence[np.ndarray]
Row = Sequence[Any] | None
"""The values of one feature. None where it is missing."""


@functools.cache
def _schema() -> Schema:
    return Schema("example", package="tensorflow")


@dataclass(frozen=True)
class _Wanted:
    key: str
    form: str
    """"sparse", "dense" or "ragged"."""
    kind: str
    shape: Sequence[int | None] = ()
    steps: bool = False
    """Whether it is a list of features, one for each step of a sequence."""
    optional: bool = True

    def fault(self, number: int, what: str) -> InputError:
        return InputError(f"the feature {self.key!r} of example {number} {what}")

    def values_of(self, feature: Any, number: int) -> Row:
        kind = None if feature is None else feature.WhichOneof("kind")
        if kind == self.kind:
            return getattr(feature, self.kind).value[:]
        if kind is not None:
            raise self.fault(number, f"is a {kind}, and the model takes a {self.kind}")
        return None

    def rows_in(self, contexts: Sequence[Any]) -> list[Row]:
        """A feature that has values of the right kind, as most do, need not be asked for its kind."""
        key, read = self.key, attrgetter(f"{self.kind}.value")
        return [
            None if (feature := context.get(key)) is None else read(feature)[:] or self.values_of(feature, number)
            for number, context in enumerate(contexts)
        ]

    def joined(self, rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
        """The length of each row, and all their values."""
        values = np.array([value for row in rows if row for value in row], _DTYPES[self.kind])
        return np.array([len(row) if row else 0 for row in rows], np.int64), values


@runs("ParseExample", folds=True, prepares=True)
def parse_example(*_: object, features: str, sequences: int) -> Callable[..., tuple[np.ndarray, ...]]:
    """`features` is JSON. Each dense one that has no steps takes a default. The outputs go feature by feature."""
    wanted = [_Wanted(**each) for each in json.loads(features)]
    message = _schema().SequenceExample if sequences else _schema().Example

    def run(serialized: np.ndarray, *defaults: np.ndarray) -> tuple[np.ndarray, ...]:
        if serialized.ndim > 1:
            raise InputError(f"its input must be a scalar or a vector, but has the shape {list(serialized.shape)}")
        examples = list(_parsed(message, serialized))
        contexts, fills = [example.features.feature for example in examples], iter(defaults)
        results: list[np.ndarray] = []
        for each in wanted:
            arrays = _of_steps(each, examples) if each.steps else _of_context(each, contexts, fills)
            results += arrays if serialized.ndim else _without_batch(each, arrays)
        return tuple(results)

    return run


def _parsed(message: Any, serialized: np.ndarray) -> Iterator[Any]:
    for number, data in enumerate(items(serialized)):
        try:
            yield message.FromString(data)
        except DecodeError:
            raise InputError(f"example {number} is not a serialised tf.{message.__name__}, or is damaged") from None


def _without_batch(wanted: _Wanted, arrays: Arrays) -> Arrays:
    if wanted.form == "sparse":
        return arrays[0][:, 1:], arrays[1], arrays[2][1:]
    return [array[0, ...] for array in arrays] if wanted.form == "dense" else arrays


def _of_context(wanted: _Wanted, contexts: Sequence[Any], defaults: Iterator[np.ndarray]) -> Arrays:
    rows = wanted.rows_in(contexts)
    if wanted.form == "dense":
        return [(_padded if None in wanted.shape else _fixed)(wanted, rows, next(defaults))]
    lengths, values = wanted.joined(rows)
    return as_sparse(lengths, values) if wanted.form == "sparse" else (values, splits_of(lengths))


def _fixed(wanted: _Wanted, rows: list[Row], default: np.ndarray) -> np.ndarray:
    shape = [size or 0 for size in wanted.shape]
    count = math.prod(shape)
    for number, row in enumerate(rows):
        if row is None and not default.size:
            raise wanted.fault(number, "is missing, and has no default")
        if row is None:
            rows[number] = items(default)
        elif len(row) != count:
            raise wanted.fault(number, f"has {len(row)} values, and the model takes {count}")
    return wanted.joined(rows)[1].reshape(len(rows), *shape)


def _padded(wanted: _Wanted, rows: list[Row], default: np.ndarray) -> np.ndarray:
    shape = [size or 0 for size in wanted.shape[1:]]
    count, (lengths, values) = max(math.prod(shape), 1), wanted.joined(rows)
    for number in np.flatnonzero(lengths % count):
        raise wanted.fault(int(number), f"has {lengths[number]} values, and the model takes a multiple of {count}")
    return _in_rows(lengths // count, values, shape, default.reshape(()))


def _in_rows(lengths: np.ndarray, values: np.ndarray, shape: Sequence[int], fill: np.ndarray) -> np.ndarray:
    dense = filled([len(lengths), lengths.max(initial=0), *shape], fill)
    dense[places(lengths)] = values.reshape(lengths.sum(), *shape)
    return dense


def _of_steps(wanted: _Wanted, examples: Sequence[Any]) -> Arrays:
    sequences = []
    for number, example in enumerate(examples):
        found = example.feature_lists.feature_list.get(wanted.key)
        if found is None and not wanted.optional:
            raise wanted.fault(number, "is missing")
        sequences.append([wanted.values_of(step, number) for step in (() if found is None else found.feature)])
    steps = np.array([len(sequence) for sequence in sequences], np.int64)
    lengths, values = wanted.joined(list(itertools.chain.from_iterable(sequences)))
    if wanted.form == "ragged":
        return values, splits_of(steps), splits_of(lengths)
    owners = np.stack(places(steps), 1)
    if wanted.form == "sparse":
        rows, columns = places(lengths)
        sizes = [len(steps), steps.max(initial=0), lengths.max(initial=0)]
        return np.column_stack([owners[rows], columns]), values, np.array(sizes)
    shape = [size or 0 for size in wanted.shape]
    for row in np.flatnonzero(lengths != math.prod(shape)):
        number, step = owners[row]
        raise wanted.fault(number, f"has {lengths[row]} values at step {step}, and the model takes {math.prod(shape)}")
    return _in_rows(steps, values, shape, zero(values.dtype)), steps
