"""Parse tf.Example and tf.SequenceExample. Protobuf's own parser refuses input nested over 100 deep.

As in TensorFlow, a feature stays serialised unless the model takes it. One that it takes is merged from all the
examples into one message, so protobuf gathers the values and Python only counts them.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from graphkiln.errors import InputError
from graphkiln.formats.schemas import Schema
from graphkiln.ir.host import runs
from graphkiln.runtime.host.arrays import as_sparse, filled, items, places, splits_of, strings
from graphkiln.signature import STRING, zero

_DTYPES = {"bytes_list": STRING, "float_list": np.dtype(np.float32), "int64_list": np.dtype(np.int64)}
_FEW_VALUES = 32  # Protobuf's own way to an array is slower to start.

Arrays = Sequence[np.ndarray]


@functools.cache
def _message(name: str) -> Any:
    return getattr(Schema("example", package="tensorflow"), name)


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

    def gathered(self, features: Sequence[bytes], owners: Sequence[int]) -> tuple[list[int], np.ndarray]:
        """The row splits of the `features`, and all their values. `owners` are the numbers of their examples."""
        column, dtype, ends = _message("Column")(), _DTYPES[self.kind], [0]
        merge, values = column.MergeFromString, getattr(column, self.kind).value
        values.append(b"" if dtype == STRING else 0)  # a list that was never written may not see what is merged
        del values[0]
        try:
            for feature in features:
                merge(feature)  # were they joined first, one that is cut short would read on into the next
                ends.append(len(values))
        except DecodeError:
            raise self.fault(owners[len(ends) - 1], "is damaged") from None
        if len(column.ListFields()) > 1:
            self._refuse_other_kinds(features, owners)
        if dtype == STRING:
            return ends, strings(values[:])
        return ends, np.array(values[:] if len(values) < _FEW_VALUES else values, dtype)

    def _refuse_other_kinds(self, features: Sequence[bytes], owners: Sequence[int]) -> None:
        for number, feature in zip(owners, features, strict=True):
            for field, _ in _message("Column").FromString(feature).ListFields():
                if field.name != self.kind:
                    raise self.fault(number, f"is a {field.name}, and the model takes a {self.kind}")


@runs("ParseExample", folds=True, prepares=True)
def parse_example(*_: object, features: str, sequences: int) -> Callable[..., tuple[np.ndarray, ...]]:
    """`features` is JSON. Each dense one that has no steps takes a default. The outputs go feature by feature."""
    wanted = [_Wanted(**each) for each in json.loads(features)]
    name = "SequenceExample" if sequences else "Example"

    def run(serialized: np.ndarray, *defaults: np.ndarray) -> tuple[np.ndarray, ...]:
        if serialized.ndim > 1:
            raise InputError(f"its input must be a scalar or a vector, but has the shape {list(serialized.shape)}")
        examples = list(_parsed(name, serialized))
        contexts, fills = [example.features.feature for example in examples], iter(defaults)
        results: list[np.ndarray] = []
        for each in wanted:
            arrays = _of_steps(each, examples) if each.steps else _of_context(each, contexts, fills)
            results += arrays if serialized.ndim else _without_batch(each, arrays)
        return tuple(results)

    return run


def _parsed(name: str, serialized: np.ndarray) -> Iterator[Any]:
    parse = _message(f"Unread{name}").FromString
    for number, data in enumerate(items(serialized)):
        try:
            yield parse(data)
        except DecodeError:
            raise InputError(f"example {number} is not a serialised tf.{name}, or is damaged") from None


def _without_batch(wanted: _Wanted, arrays: Arrays) -> Arrays:
    if wanted.form == "sparse":
        return arrays[0][:, 1:], arrays[1], arrays[2][1:]
    return [array[0, ...] for array in arrays] if wanted.form == "dense" else arrays


def _of_context(wanted: _Wanted, contexts: Sequence[Any], defaults: Iterator[np.ndarray]) -> Arrays:
    features = [context.get(wanted.key, b"") for context in contexts]
    splits, values = wanted.gathered(features, range(len(features)))
    if wanted.form == "sparse" and features and splits == list(range(len(splits))):  # as for most features
        indices, shape = _one_in_each_row(len(features))
        return indices, values, shape
    lengths = _lengths(splits)
    if wanted.form != "dense":
        return as_sparse(lengths, values) if wanted.form == "sparse" else (values, splits_of(lengths))
    if None in wanted.shape:
        return [_padded(wanted, lengths, values, next(defaults))]
    return [_fixed(wanted, features, lengths, values, next(defaults))]


@functools.lru_cache(16)
def _one_in_each_row(count: int) -> tuple[np.ndarray, np.ndarray]:
    indices, _, shape = as_sparse(ones := np.ones(count, np.int64), ones)
    indices.flags.writeable = shape.flags.writeable = False
    return indices, shape


def _lengths(splits: Sequence[int]) -> np.ndarray:
    array = np.array(splits, np.int64)
    return array[1:] - array[:-1]


def _fixed(
    wanted: _Wanted, features: Sequence[bytes], lengths: np.ndarray, values: np.ndarray, default: np.ndarray
) -> np.ndarray:
    """A feature of no kind is missing. One with an empty list is not."""
    shape = [size or 0 for size in wanted.shape]
    count = math.prod(shape)
    if all(features) and not np.count_nonzero(lengths != count):
        return values.reshape(len(features), *shape)
    present = np.array(list(map(bool, features)))
    for number in np.flatnonzero(present & (lengths != count)).tolist():
        raise wanted.fault(number, f"has {lengths[number]} values, and the model takes {count}")
    if not default.size:
        raise wanted.fault(features.index(b""), "is missing, and has no default")
    dense = np.empty((len(features), *shape), values.dtype)
    dense[present], dense[~present] = values.reshape(-1, *shape), default.reshape(shape)
    return dense


def _padded(wanted: _Wanted, lengths: np.ndarray, values: np.ndarray, default: np.ndarray) -> np.ndarray:
    shape = [size or 0 for size in wanted.shape[1:]]
    count = max(math.prod(shape), 1)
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
        sequences.append([] if found is None else found.feature[:])
    steps = np.array([len(sequence) for sequence in sequences], np.int64)
    owners = np.stack(places(steps), 1)
    splits, values = wanted.gathered(list(itertools.chain.from_iterable(sequences)), owners[:, 0].tolist())
    lengths = _lengths(splits)
    if wanted.form == "ragged":
        return values, splits_of(steps), splits_of(lengths)
    if wanted.form == "sparse":
        rows, columns = places(lengths)
        sizes = [len(steps), steps.max(initial=0), lengths.max(initial=0)]
        return np.column_stack([owners[rows], columns]), values, np.array(sizes)
    shape = [size or 0 for size in wanted.shape]
    for row in np.flatnonzero(lengths != math.prod(shape)):
        number, step = owners[row]
        raise wanted.fault(number, f"has {lengths[row]} values at step {step}, and the model takes {math.prod(shape)}")
    return _in_rows(steps, values, shape, zero(values.dtype)), steps
