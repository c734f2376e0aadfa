"""Predict, classify and regress, and the descriptions of a model, as far as REST and gRPC agree on them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.errors import InputError, listing
from graphkiln.serve.core.batching import Arrays
from graphkiln.serve.core.catalog import UNLOADED, Catalog, Method, Servable
from graphkiln.serve.errors import NotFoundError
from graphkiln.serve.files.models_config import serving
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.statistics import Trace
from graphkiln.serve.tfserving.tensors import arrange, describe_tensor, example_inputs
from graphkiln.signature import STRING, shape_text, type_name

_STATES = {"LOADING": "LOADING", "READY": "AVAILABLE", "UNAVAILABLE": "END"}
_FLOAT = np.dtype(np.float32)


def resolve(catalog: Catalog, name: str, version: int | None, label: str | None) -> int | None:
    """The version that a request asks for, or None for the highest."""
    if not name:
        raise InputError("Missing ModelSpec name.")
    if name not in catalog.models:
        wanted = f"Latest({name})" if version is None else f"Specific({name}, {version})"
        raise NotFoundError(f"Servable not found for request: {wanted}")
    if label is None:
        return version
    labels = catalog.models[name].version_labels
    if label not in labels:
        raise InputError(f"Unrecognized servable version label: {label!r}. The model has {listing(sorted(labels))}.")
    return labels[label]


async def predict(frontend: Frontend, trace: Trace, method: Method, given: Arrays) -> Arrays:
    inputs, widened = arrange(method.signature, given)
    outputs = await frontend.run(trace, method, inputs)
    if widened:
        return {name: array[:, 0] if array.shape[1:] == (1,) else array for name, array in outputs.items()}
    return outputs


async def classify(frontend: Frontend, trace: Trace, method: Method, examples: Sequence[bytes]) -> tuple[Any, Any]:
    """The labels and the scores of each example's classes. Where the model gives only one, the other is blank."""
    if not method.signature.outputs.keys() & {"classes", "scores"}:
        raise InputError(f"To classify, the signature {method.name!r} must give 'classes' or 'scores'.")
    outputs = await frontend.run(trace, method, example_inputs(method, examples))
    shape = next(outputs[name].shape for name in ("classes", "scores") if name in outputs)
    labels, scores = outputs.get("classes", np.full(shape, b"", STRING)), outputs.get("scores", np.zeros(shape, _FLOAT))
    shapes = [(len(examples), shape[-1] if shape else 1)]
    return _expect("classes", labels, STRING, shapes), _expect("scores", scores, _FLOAT, shapes)


async def regress(frontend: Frontend, trace: Trace, method: Method, examples: Sequence[bytes]) -> np.ndarray:
    if "outputs" not in method.signature.outputs:
        raise InputError(f"To regress, the signature {method.name!r} must give 'outputs'.")
    outputs = await frontend.run(trace, method, example_inputs(method, examples))
    return _expect("outputs", outputs["outputs"], _FLOAT, [(len(examples),), (len(examples), 1)]).ravel()


def _expect(name: str, array: np.ndarray, dtype: np.dtype, shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    if array.dtype != dtype or array.shape not in shapes:
        found = f"{type_name(array.dtype)} {shape_text(array.shape)}"
        raise InputError(f"The model gives {name!r} as {found}, but must give {type_name(dtype)} {list(shapes[0])}.")
    return array


def model_status(catalog: Catalog, name: str, version: int | None, label: str | None) -> Any:
    version = resolve(catalog, name, version, label)
    entry = catalog.entry(name)
    response = serving.GetModelStatusResponse()
    for number, status in sorted(entry.statuses.items(), reverse=True):
        if version in (None, number):
            reason = "" if status == UNLOADED else status.reason or entry.fault
            failed = status.state == "UNAVAILABLE" and reason
            outcome = {"error_code": "UNKNOWN" if failed else "OK", "error_message": reason}
            response.model_version_status.add(version=number, state=_STATES[status.state], status=outcome)
    if not response.model_version_status:
        lack = "any versions" if version is None else f"version {version}"
        raise NotFoundError(f"Could not find {lack} of model {name}. {entry.fault}".strip())
    return response


def signature_defs(servable: Servable) -> Mapping[str, Any]:
    """The fields of each SignatureDef, as protobuf's JSON spells them."""
    return {
        name: {
            "inputs": {
                key: describe_tensor(spec, method.input_tensors.get(key, key))
                for key, spec in method.signature.inputs.items()
            },
            "outputs": {
                key: describe_tensor(spec, method.output_tensors.get(key, key))
                for key, spec in method.signature.outputs.items()
            },
            "method_name": method.kind,
        }
        for name, method in servable.methods.items()
    }
