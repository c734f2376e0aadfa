"""An inference call, as far as HTTP and gRPC agree on it."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln.errors import InputError
from graphkiln.serve.core.batching import Arrays
from graphkiln.serve.core.catalog import Servable
from graphkiln.serve.core.interface import choose_outputs
from graphkiln.serve.datatypes import DTYPES, pack
from graphkiln.serve.errors import DeadlineError, UnavailableError
from graphkiln.serve.front.body import is_count
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.json_data import member
from graphkiln.serve.front.statistics import Trace
from graphkiln.serve.kserve.classification import top_classes
from graphkiln.serve.kserve.shared_memory import Place, place_of

_MAX_RANK = 64  # NumPy's

Parameters = dict[str, Any]


class Answer(NamedTuple):
    name: str
    array: np.ndarray
    parameters: Parameters
    """Those that the request gave for this output."""
    place: Place | None
    """If set, the array has been written there, and the reply carries no data."""


def version_number(text: str) -> int | None:
    if text and not is_count(text):
        raise InputError(f"The model version is {text!r}, but must be a number.")
    return int(text) if text else None


def find(frontend: Frontend, name: str, version: str, trace: Trace) -> Servable:
    trace.api = "infer"
    return frontend.find(name, version_number(version), trace)


def check_input(name: str, datatype: str, shape: Sequence[Any], seen: Container[str]) -> np.dtype:
    if name in seen:
        raise InputError(f"The request lists input {name!r} more than once.")
    if datatype not in DTYPES:
        raise InputError(f"The datatype of input {name!r} is {datatype!r}, but must be one of {', '.join(DTYPES)}.")
    if len(shape) > _MAX_RANK or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise InputError(f"The shape of input {name!r} must be a short list of integers, each 0 or more.")
    return DTYPES[datatype]


def shaped(name: str, values: np.ndarray, shape: list[int]) -> np.ndarray:
    try:
        return values.reshape(shape)
    except ValueError:
        raise InputError(f"Input {name!r} has {values.size} values, which do not fill its shape {shape}.") from None


class Call:
    """What a request asks of a servable, apart from its inputs."""

    def __init__(
        self, frontend: Frontend, servable: Servable, wanted: Sequence[tuple[str, Parameters]], parameters: Parameters
    ) -> None:
        self._frontend, self.servable, self._asked = frontend, servable, dict(wanted)
        self.names = choose_outputs(servable.interface.signature, [name for name, _ in wanted])
        self._extras = {name: _read_extras(frontend, name, given) for name, given in wanted if given}
        self._priority, self._timeout_secs = _scheduling(parameters)

    async def run(self, trace: Trace, checked: Arrays) -> Arrays:
        try:
            return await self._frontend.run(
                trace, self.servable.main_method, checked, self._priority, self._timeout_secs
            )
        except DeadlineError as error:
            raise UnavailableError(str(error)) from None  # Triton's status for it

    def answers(self, outputs: Arrays) -> list[Answer]:
        answers, interface = [], self.servable.interface
        for name in self.names:
            array = interface.to_client(name, outputs[name])
            classes, place = self._extras.get(name, (0, None))
            if classes:
                array = top_classes(name, array, classes, self.servable.labels.get(name, ()), interface.batched)
            if place:
                place.write(name, pack(array))
            answers.append(Answer(name, array, self._asked.get(name, {}), place))
        return answers

    async def infer(self, trace: Trace, inputs: Arrays) -> list[Answer]:
        return self.answers(await self.run(trace, self.servable.interface.to_model(inputs)))


def _read_extras(frontend: Frontend, name: str, parameters: Parameters) -> tuple[int, Place | None]:
    owner = f"output {name!r}"
    if (classes := member(parameters, "classification", int, owner, 0)) < 0:
        raise InputError(f"In {owner}, 'classification' must not be negative.")
    return classes, place_of(frontend, parameters, owner)


def _scheduling(parameters: Parameters) -> tuple[int, float]:
    priority = member(parameters, "priority", int, "the request's parameters", 0)
    return priority, min(member(parameters, "timeout", int, "the request's parameters", 0), 2**63) / 1e6
