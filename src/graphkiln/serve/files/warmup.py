"""The requests that a model's owner left for warming it up: Triton's `model_warmup`, and TensorFlow Serving's file."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from graphkiln.errors import ModelError, listing
from graphkiln.formats.records import read_records
from graphkiln.serve.datatypes import unpack
from graphkiln.serve.files.config import Config, file_inside
from graphkiln.serve.files.models_config import serving
from graphkiln.signature import STRING, Signature

RECORDS_FILE = "assets.extra/tf_serving_warmup_requests"
MAX_RECORDS = 1000


def configured_requests(config: Config, signature: Signature, folder: Path) -> Iterator[dict[str, np.ndarray]]:
    """The inputs of each `model_warmup`, as a client would send them."""
    for sample in config.model_warmup:
        if set(sample.inputs) != set(signature.inputs):
            given, taken = listing(sorted(sample.inputs)), listing(signature.inputs)
            raise ModelError(f"The warm-up {sample.name!r} gives the inputs {given}, but the model takes {taken}.")
        rows = {name: _row(name, sample.inputs[name], spec.dtype, folder) for name, spec in signature.inputs.items()}
        if config.max_batch_size:
            rows = {name: np.stack([row] * max(sample.batch_size, 1)) for name, row in rows.items()}
        yield from [rows] * max(sample.count, 1)


def _row(name: str, entry: Any, dtype: np.dtype, folder: Path) -> np.ndarray:
    shape, kind = list(entry.dims), entry.WhichOneof("input_data_type")
    if min(shape, default=0) < 0 or kind is None:
        raise ModelError(f"The warm-up input {name!r} needs fixed dims, and zero_data, random_data or input_data_file.")
    if kind == "input_data_file":
        data = memoryview(file_inside(folder, f"warmup/{entry.input_data_file}").read_bytes())
        size = len(data) if dtype == STRING else math.prod(shape) * dtype.itemsize  # The file may be longer.
        return unpack(name, data[:size], dtype, shape).reshape(shape)
    if dtype == STRING:
        return np.full(shape, b"", STRING)
    # Random integers stay 0, which is a valid index into any table.
    values = np.random.default_rng(0).random(shape) if kind == "random_data" else np.zeros(shape)
    return values.astype(dtype)


def recorded_requests(saved_model: Path) -> list[Any]:
    """The `PredictionLog`s beside a SavedModel."""
    if not (path := saved_model / RECORDS_FILE).is_file():
        return []
    try:
        logs = [serving.PredictionLog.FromString(record) for record in read_records(path)]
    except (DecodeError, ValueError):
        raise ModelError(f"{path} is damaged, or is not a TFRecord file of PredictionLogs.") from None
    if len(logs) > MAX_RECORDS:
        raise ModelError(f"{path} has {len(logs)} records, but the limit is {MAX_RECORDS}.")
    return logs
