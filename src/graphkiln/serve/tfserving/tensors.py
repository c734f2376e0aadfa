"""Requests' tensors and examples as a model's inputs, and its outputs as TensorProtos."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from graphkiln.errors import InputError, ModelError, listing
from graphkiln.formats.tensors import TfType, decode_full_shape, decode_tensor
from graphkiln.serve.core.batching import Arrays
from graphkiln.serve.core.catalog import Method
from graphkiln.serve.errors import TooLargeError
from graphkiln.serve.files.models_config import serving
from graphkiln.signature import STRING, Signature, TensorSpec

_PackedValues = serving.PackedValues

# TensorFlow's name for each type, and the field of a TensorProto that lists its values.
_TYPES: dict[np.dtype, tuple[str, str]] = {
    np.dtype(np.float16): ("DT_HALF", "half_val"),
    np.dtype(ml_dtypes.bfloat16): ("DT_BFLOAT16", "half_val"),
    np.dtype(np.float32): ("DT_FLOAT", "float_val"),
    np.dtype(np.float64): ("DT_DOUBLE", "double_val"),
    np.dtype(np.complex64): ("DT_COMPLEX64", "scomplex_val"),
    np.dtype(np.complex128): ("DT_COMPLEX128", "dcomplex_val"),
    STRING: ("DT_STRING", "string_val"),
    **{np.dtype(name): (f"DT_{name.upper()}", f"{name}_val") for name in ("bool", "int64", "uint32", "uint64")},
    **{np.dtype(name): (f"DT_{name.upper()}", "int_val") for name in ("int8", "uint8", "int16", "uint16", "int32")},
}


def decode_inputs(tensors: Mapping[str, Any], limit: int) -> dict[str, np.ndarray]:
    inputs, size = {}, 0
    for name, tensor in tensors.items():
        try:
            # One listed value can stand for any number of them, so the message's own size is no bound.
            size += math.prod(decode_full_shape(tensor.tensor_shape)) * _element_size(tensor)
            if size > limit:
                raise TooLargeError.of(f"Input {name!r}, with those before it,", limit)
            array = decode_tensor(tensor)
        except ModelError as error:
            raise InputError(f"Input {name!r} cannot be read: {error}.") from None
        # Kernels assume that a bool's byte is 0 or 1.
        inputs[name] = np.asarray(array.view(np.uint8) != 0 if array.dtype == bool else array, order="C")
    return inputs


def _element_size(tensor: Any) -> int:
    dtype = TfType.numbered(tensor.dtype).numpy
    is_filled = dtype == STRING and 0 < len(tensor.string_val) < math.prod(decode_full_shape(tensor.tensor_shape))
    return dtype.itemsize + (len(tensor.string_val[-1]) if is_filled else 0)


def encode_tensor(array: np.ndarray, tensor: Any, as_content: bool) -> None:
    tensor.dtype, field = _TYPES[array.dtype]
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    if as_content and array.dtype != STRING:
        tensor.tensor_content = array.tobytes()
    elif field in _PackedValues.DESCRIPTOR.fields_by_name:
        tensor.MergeFromString(_PackedValues(**{field: array.tobytes()}).SerializeToString())
    else:
        getattr(tensor, field).extend((array.view(np.uint16) if field == "half_val" else array).ravel().tolist())


def describe_tensor(spec: TensorSpec, name: str) -> dict[str, Any]:
    dims = [{"size": str(-1 if size is None else size), "name": ""} for size in spec.shape or ()]
    shape = {"dim": dims, "unknown_rank": spec.shape is None}
    return {"dtype": _TYPES[spec.dtype][0], "tensor_shape": shape, "name": name}


def arrange(signature: Signature, given: Arrays) -> tuple[Arrays, bool]:
    """The checked inputs, and whether a list of n values was taken for the n rows of a model's one [?, 1] input.

    TensorFlow Serving does not check shapes, and its own first example relies on that.
    """
    widened = False
    if len(given) == 1 and given.keys() == signature.inputs.keys():
        [(name, array)] = given.items()
        if widened := array.ndim == 1 and signature.inputs[name].shape == (None, 1):
            given = {name: array[:, np.newaxis]}
    return dict(zip(signature.inputs, signature.arrange(given), strict=True)), widened


def with_context(examples: Sequence[bytes], context: bytes, limit: int) -> list[bytes]:
    """Protobuf merges messages that follow one another, and an example's own features win by coming last."""
    if not examples:
        raise InputError("The request has no examples.")
    if len(context) * len(examples) > limit:
        raise TooLargeError.of("The context, repeated for each example,", limit)
    return [context + example for example in examples]


def decode_examples(given: Any, limit: int) -> list[bytes]:
    listed = getattr(given, given.WhichOneof("kind") or "example_list")
    return with_context(listed.examples, listed.context, limit)


def example_inputs(method: Method, examples: Sequence[bytes]) -> Arrays:
    specs = method.signature.inputs
    if list(specs) != ["inputs"] or specs["inputs"].dtype != STRING:
        found = f"{method.name!r} takes {listing(specs)}"
        raise InputError(f"Examples need a signature whose one input is the string 'inputs', but {found}.")
    return arrange(method.signature, {"inputs": np.array(examples, STRING)})[0]


def replayed(log: Any, limit: int) -> Iterator[tuple[str, Arrays]]:
    """The signature's name and the inputs of each run that a warm-up record asks for."""
    if (kind := log.WhichOneof("log_type")) is None:
        raise ModelError("A warm-up record is none of predict, classify, regress and multi-inference.")
    request = getattr(log, kind).request
    if kind == "predict_log":
        yield request.model_spec.signature_name, decode_inputs(request.inputs, limit)
        return
    for task in request.tasks if kind == "multi_inference_log" else [request]:
        yield task.model_spec.signature_name, {"inputs": np.array(decode_examples(request.input, limit), STRING)}
