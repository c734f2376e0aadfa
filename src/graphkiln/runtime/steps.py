"""Step through a branch or a loop in Python, with a plan of its own for each body."""

from collections.abc import Sequence

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.bodies import carried_count, no_rows
from graphkiln.ir.values import constant_of, operands, origin
from graphkiln.runtime.backend import Runner
from graphkiln.runtime.plan import Segment
from graphkiln.signature import shape_text


class _StepRunner:
    def __init__(self, segment: Segment) -> None:
        (self._node,) = segment.nodes
        self._inputs, self._operands = segment.inputs, operands(self._node)
        self._constants = {value: array for value in self._operands if (array := constant_of(value)) is not None}
        self._wanted = [self._node.outputs.index(value) for value in segment.outputs]

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = self._constants | dict(zip(self._inputs, arrays, strict=True))
        results = self._run(*map(values.__getitem__, self._operands))
        return [results[index] for index in self._wanted]

    def _run(self, condition: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        raise NotImplementedError


class BranchRunner(_StepRunner):
    def __init__(self, segment: Segment, then_branch: Runner, else_branch: Runner) -> None:
        super().__init__(segment)
        self.bodies = then_branch, else_branch

    def _run(self, condition: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        return self.bodies[0 if condition else 1](arrays)


class LoopRunner(_StepRunner):
    def __init__(self, segment: Segment, body: Runner) -> None:
        super().__init__(segment)
        self.bodies = (body,)
        self._carried = carried_count(self._node)

    def _run(self, condition: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        carried, captured = arrays[: self._carried], arrays[self._carried :]
        if not condition:
            return [*map(np.copy, carried), *map(no_rows, self._node.outputs[self._carried :])]
        rounds = []
        while condition:
            condition, *results = self.bodies[0]([*carried, *captured])
            carried = tuple(results[: self._carried])
            rounds.append(results[self._carried :])
        return [*carried, *map(self._stacked, zip(*rounds, strict=True))]

    def _stacked(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        if len(shapes := list(dict.fromkeys(row.shape for row in rows))) > 1:
            first, second = map(shape_text, shapes[:2])
            raise InputError(f"Node {origin(self._node)!r} fails: it cannot stack rows of shapes {first} and {second}.")
        return np.stack(rows)
