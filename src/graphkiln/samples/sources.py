"""Find out which form the samples have, and open them."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.errors import InputError, listing
from graphkiln.ir import Model
from graphkiln.samples.arrays import read_arrays
from graphkiln.samples.pictures import SUFFIXES, Pictures
from graphkiln.samples.records import WARM_UP_FILE, read_record_file
from graphkiln.samples.requests import read_requests
from graphkiln.samples.stream import Samples, Spool
from graphkiln.signature import STRING, ShapeRange, TensorSpec

Given = str | os.PathLike[str] | np.ndarray | Iterable[Any]
"""A path, the arrays of one large call, or an iterable of calls."""

MOST_ITEMS = 10_000
"""Of an iterable, which may be endless."""

_ARRAYS = (".npy", ".npz")
_REQUESTS = (".json", ".jsonl")


def open_samples(
    given: Given,
    model: Model,
    ranges: Mapping[str, ShapeRange] | None = None,
    *,
    scaling: str | None = None,
    resize: str = "stretch",
) -> Samples:
    specs = model.signature.inputs
    pictures = Pictures(specs, ranges or {}, scaling, resize)
    if isinstance(given, str | os.PathLike):
        parses_examples = any(node.op_type == "ParseExample" for node in model.graph.all_nodes())
        return Samples(_reader(Path(given), pictures, parses_examples), model.signature, str(given))
    if isinstance(given, Mapping | np.ndarray):
        return Samples(lambda: [_call(given, specs)], model.signature, "the arrays")
    if not isinstance(given, Iterable):
        raise InputError(f"Give the samples as a path, a dict of arrays or an iterable, not {type(given).__name__}.")
    calls = Spool(_call(item, specs) for item in itertools.islice(given, MOST_ITEMS))
    return Samples(lambda: calls, model.signature, "the iterable")


def read_labels(given: str | os.PathLike[str] | Iterable[int]) -> np.ndarray:
    """The right class of each sample: from a sequence, an `.npy`, or a text file with a number on each line."""
    try:
        if not isinstance(given, str | os.PathLike):
            labels = np.array(list(given))
        elif Path(given).suffix.lower() == ".npy":
            labels = np.load(given)
        else:
            labels = np.array(Path(given).read_text("utf-8-sig").split(), np.int64)
        if labels.dtype.kind not in "iu" or labels.size != len(labels):
            raise ValueError(f"they are {labels.dtype} of shape {list(labels.shape)}")
    except (OSError, ValueError, OverflowError, EOFError, TypeError) as error:
        raise InputError(f"Cannot read the labels as one class number for each sample: {error}.") from None
    return labels.reshape(-1)


def _reader(path: Path, pictures: Pictures, parses_examples: bool) -> Callable[[], Iterator[Mapping[str, Any]]]:
    specs = pictures.specs
    whole = (*SUFFIXES, *([".wav"] if all(spec.dtype == STRING for spec in specs.values()) else []))
    files = _listed(path, whole) if path.is_dir() else [path]

    def read_file(file: Path) -> Iterable[Mapping[str, Any]]:
        if file.suffix.lower() in _ARRAYS:
            return [read_arrays(file, specs)]
        if file.suffix.lower() in _REQUESTS:
            return read_requests(file, specs)
        return read_record_file(file, pictures, parses_examples=parses_examples)

    def read() -> Iterator[Mapping[str, Any]]:
        try:
            if files[0].suffix.lower() in whole:
                yield from pictures.calls((str(file), file.read_bytes()) for file in files)
            else:
                yield from itertools.chain.from_iterable(map(read_file, files))
        except OSError as error:
            raise InputError(f"Cannot read the samples {error.filename or path}: {error.strerror or error}.") from None

    return read


def _listed(folder: Path, whole: Sequence[str]) -> list[Path]:
    """The files of one form, by name. Notes and annotations often lie beside pictures, and are passed over."""
    files = sorted(
        file
        for file in folder.rglob("*")
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )
    forms: list[Callable[[Path], bool]] = [
        lambda file: file.name == WARM_UP_FILE,
        lambda file: file.suffix.lower() in whole,
        lambda file: "record" in "".join(file.suffixes).lower() or "-of-" in file.stem,
        lambda file: file.suffix.lower() in _ARRAYS,
        lambda file: file.suffix.lower() in _REQUESTS,
    ]
    for form in forms:
        if found := list(filter(form, files)):
            return found
    raise InputError(f"There are no samples in {folder}: no pictures, TFRecords, .npz, .npy or .json files.")


def _call(item: Any, specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    """A dict by name, a tuple in the signature's order, or the one input. A lone example gets its batch axis."""
    if not isinstance(item, Mapping):
        are_arrays = isinstance(item, list) and all(getattr(each, "ndim", 0) for each in item)
        values = item if isinstance(item, tuple) or (are_arrays and len(item) == len(specs)) else [item]
        if len(values) != len(specs):
            raise InputError(f"A sample has {len(values)} parts, but the model takes {listing(specs)}. Give dicts.")
        item = dict(zip(specs, values, strict=True))
    call = {name: np.asarray(value) if hasattr(value, "__array__") else value for name, value in item.items()}
    for name in call.keys() & specs.keys():
        value, shape = call[name], specs[name].shape
        rank = 0 if isinstance(value, bytes | str) else getattr(value, "ndim", None)
        if shape and shape[0] in (None, 1) and rank == len(shape) - 1:
            call[name] = value[np.newaxis] if isinstance(value, np.ndarray) else [value]
    return call
