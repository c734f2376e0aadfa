"""Find out which form the samples have, and open them."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.errors import InputError, listing
from graphkiln.ir import Model
from graphkiln.samples.arrays import ARRAY_SUFFIXES, read_arrays
from graphkiln.samples.folders import sample_files
from graphkiln.samples.pictures import Pictures
from graphkiln.samples.records import read_record_file
from graphkiln.samples.requests import REQUEST_SUFFIXES, read_requests
from graphkiln.samples.stream import Placed, Samples, Spool
from graphkiln.signature import ShapeRange, TensorSpec

Given = str | os.PathLike[str] | np.ndarray | Iterable[Any]
"""A path, the arrays of one large call, or an iterable of calls."""

MOST_ITEMS = 10_000
"""Of an iterable, which may be endless."""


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


def _reader(path: Path, pictures: Pictures, parses_examples: bool) -> Callable[[], Iterator[Mapping[str, Any]]]:
    specs = pictures.specs
    files = sample_files(path, pictures) if path.is_dir() else [path]

    def read_file(file: Path) -> Iterable[Mapping[str, Any]]:
        if file.suffix.lower() in ARRAY_SUFFIXES:
            return [Placed(read_arrays(file, specs), file)]
        if file.suffix.lower() in REQUEST_SUFFIXES:
            return read_requests(file, specs)
        return read_record_file(file, pictures, parses_examples=parses_examples)

    def read() -> Iterator[Mapping[str, Any]]:
        try:
            if pictures.takes(files[0]):
                yield from pictures.calls((str(file), file.read_bytes()) for file in files)
            else:
                yield from itertools.chain.from_iterable(map(read_file, files))
        except OSError as error:
            raise InputError(f"Cannot read the samples {error.filename or path}: {error.strerror or error}.") from None

    return read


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
