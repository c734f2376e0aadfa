"""Number the values that pass between steps, so that a call keeps them in a list and looks nothing up."""

from collections.abc import Iterable, Sequence
from typing import Any

from onnx_ir import Value

from graphkiln.ir.values import constant_of

Step = tuple[Sequence[Value | None], Sequence[Value]]
"""What it reads, with None for an input that is left out, and what it gives."""


class Wiring:
    """A call's list holds the `constants`, then the inputs, and then the outputs of each step in turn."""

    def __init__(self, inputs: Iterable[Value], steps: Sequence[Step], results: Sequence[Value]) -> None:
        read = dict.fromkeys([*(value for taken, _ in steps for value in taken), *results])
        known = [value for value in read if value is None or constant_of(value) is not None]
        order = [*known, *inputs, *(value for _, given in steps for value in given)]
        places = {value: place for place, value in enumerate(order)}
        self.constants: list[Any] = list(map(constant_of, known))
        self.operands = [[places[value] for value in taken] for taken, _ in steps]
        self.results = [places[value] for value in results]
