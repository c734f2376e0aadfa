"""Where an engine's tensors part from the reference's."""

import math
from collections.abc import Mapping

import numpy as np
from onnx_ir import Value

from graphkiln.errors import GraphkilnError
from graphkiln.ir.lineage import name_of
from graphkiln.ir.values import made_by
from graphkiln.samples import Arrays
from graphkiln.verify.measures import Errors, percent
from graphkiln.verify.reference import Reference
from graphkiln.verify.subject import Subject, as_floats


def tensor_errors(engine: Subject, reference: Subject, inputs: Arrays) -> dict[str, float]:
    """For each tensor that both have, by name and in the order that they are computed."""
    return _errors(_named_tensors(engine, inputs), _named_tensors(reference, inputs))


def first_divergence(engine: Subject, reference: Reference, inputs: Arrays, limit: float) -> str:
    """As a sentence."""
    try:
        lowered = _named_tensors(reference.subject, inputs)
        errors = _errors(_named_tensors(engine, inputs), lowered)
    except GraphkilnError:
        return ""
    if max(errors.values(), default=0) <= limit:
        errors |= _errors(lowered, reference.tensors(inputs, list(lowered)))
    if not errors:
        return ""
    tensor = next((name for name, error in errors.items() if error > limit), None)
    lead = "The first node that diverges is" if tensor else "No node diverges much by itself. The worst is"
    tensor = tensor or max(errors, key=errors.__getitem__)
    by = f"by {percent(errors[tensor])}" if math.isfinite(errors[tensor]) else "with NaN or infinity"
    return f"{lead} {node_of(tensor)!r}, {by}."


def node_of(tensor: str) -> str:
    return tensor.rpartition(":")[0]


def _named_tensors(subject: Subject, inputs: Arrays) -> dict[str, np.ndarray]:
    values: dict[str, Value] = {}
    for value in subject.numbers_behind(subject.graph.outputs):
        name = name_of(value)
        if name and "#" not in name and not made_by(value, "QuantizeLinear"):
            values.setdefault(name, value)
    tensors = subject.tap(list(values.values()))(inputs)
    return {name: tensors[value] for name, value in values.items()}


def _errors(got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray]) -> dict[str, float]:
    comparable = (name for name in got if name in want and got[name].size == want[name].size)
    return {name: _error(got[name], want[name]) for name in comparable if got[name].dtype.kind not in "biuO"}


def _error(got: np.ndarray, want: np.ndarray) -> float:
    """In whichever layout fits, since the two sides may hold their channels on different axes."""
    found = []
    for each in (got, *([np.moveaxis(got, 1, -1), np.moveaxis(got, -1, 1)] if got.ndim > 2 else [])):
        if each is got or each.shape == want.shape:
            errors = Errors()
            errors.add(as_floats(each).reshape(-1), want.reshape(-1))
            found.append(errors.overall)
    return min(found)
