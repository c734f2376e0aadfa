"""TFRecord files of tf.Examples, or of the requests that warm up TensorFlow Serving."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from graphkiln.errors import InputError, ModelError, listing
from graphkiln.formats.records import read_records
from graphkiln.formats.schemas import Schema
from graphkiln.formats.tensors import decode_tensor
from graphkiln.samples.pictures import Pictures, in_calls
from graphkiln.samples.stream import Arrays
from graphkiln.signature import STRING, TensorSpec

WARM_UP_FILE = "tf_serving_warmup_requests"

_PICTURE_KEYS = ("image/encoded", "image")


def read_record_file(path: Path, pictures: Pictures, *, parses_examples: bool) -> Iterator[Arrays]:
    """A model that `parses_examples` gets each whole. Any other gets the features that are named as its inputs."""
    specs, serving = pictures.specs, Schema("serving", package="tensorflow.serving")
    try:
        records = read_records(path)
        if (first := next(records, None)) is None:
            return
        records = itertools.chain([first], records)
        if serving.PredictionLog.FromString(first).WhichOneof("log_type"):
            yield from _requests(path, map(serving.PredictionLog.FromString, records), specs)
        elif parses_examples and len(specs) == 1:
            yield from in_calls(specs, (dict.fromkeys(specs, np.array(record, STRING)) for record in records))
        else:
            examples = map(Schema("example", package="tensorflow").Example.FromString, records)
            yield from in_calls(specs, (_row(path, each.features.feature, pictures) for each in examples))
    except (ValueError, DecodeError, ModelError) as error:
        raise InputError(
            f"Cannot read the samples {path} as TFRecords: {error}. Other forms are known by their names: "
            ".npz, .npy, .json, .jsonl, or a picture's."
        ) from None


def _requests(path: Path, logs: Iterator[Any], specs: Mapping[str, TensorSpec]) -> Iterator[Arrays]:
    """Requests for the model's other signatures are passed over."""
    found = False
    for log in logs:
        kind = log.WhichOneof("log_type") or "predict_log"
        request = getattr(log, kind).request
        if kind == "predict_log":
            call = {name: decode_tensor(tensor) for name, tensor in request.inputs.items()}
        else:
            listed = getattr(request.input, request.input.WhichOneof("kind") or "example_list")
            call = {"inputs": np.array([listed.context + example for example in listed.examples], STRING)}
        if call.keys() == specs.keys():
            found = True
            yield call
    if not found:
        raise InputError(f"No request in {path} has the model's inputs, {listing(specs)}.")


def _row(path: Path, features: Mapping[str, Any], pictures: Pictures) -> Arrays:
    row = {}
    for name, spec in pictures.specs.items():
        key = next(filter(features.__contains__, (name, *(_PICTURE_KEYS if len(pictures.specs) == 1 else ()))), None)
        if key is None or (kind := features[key].WhichOneof("kind")) is None:
            raise InputError(f"An example in {path} has no feature {name!r}. It has {listing(sorted(features))}.")
        values = list(getattr(features[key], kind).value)
        if kind == "bytes_list" and spec.dtype != STRING and len(values) == 1:
            row[name] = pictures.converted(name, f"{key!r} in {path}", values[0])
            continue
        shape = (-1,) if spec.shape is None else tuple(-1 if size is None else size for size in spec.shape[1:])
        try:
            row[name] = np.array(values, spec.dtype).reshape(shape)
            fits = (kind == "bytes_list") == (spec.dtype == STRING) and (kind != "float_list" or spec.dtype.kind == "f")
        except (ValueError, OverflowError):
            fits = False
        if not fits:
            raise InputError(f"The feature {key!r} in {path} is a {kind} of {len(values)}, but {name!r} is {spec}.")
    return row
