"""Step through a branch or a loop in Python, with a plan of its own for each body."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.bodies import IF, carried_count, no_rows
from graphkiln.ir.values import constant_of, operands, origin
from graphkiln.runtime.backend import Runner
from graphkiln.runtime.plan import Segment
from graphkiln.runtime.rounds import SideBySide
from graphkiln.signature import shape_text


def step_runner(segment: Segment, bodies: Mapping[str, Runner]) -> Runner:
    kind = _BranchRunner if segment.nodes[0].op_type == IF else _LoopRunner if "body" in bodies else _MapRunner
    return kind(segment, bodies)


class _StepRunner:
    def __init__(self, segment: Segment, bodies: Mapping[str, Runner]) -> None:
        self.bodies = bodies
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


class _BranchRunner(_StepRunner):
    def _run(self, condition: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        return self.bodies["then_branch" if condition else "else_branch"](arrays)


class _LoopRunner(_StepRunner):
    def _run(self, condition: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        count = carried_count(self._node)
        carried, captured = list(arrays[:count]), arrays[count:]
        if not condition:
            return [*map(np.copy, carried), *map(no_rows, self._node.outputs[count:])]
        rounds = list(self._rows(carried, captured))
        return [*carried, *map(self._stacked, zip(*rounds, strict=True))]

    def _rows(self, carried: list[np.ndarray], captured: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Those of each round. It keeps `carried` up to date."""
        go: Any = True
        while go:
            go, *results = self.bodies["body"]([*carried, *captured])
            carried[:] = results[: len(carried)]
            yield results[len(carried) :]

    def _stacked(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        if len(shapes := list(dict.fromkeys(row.shape for row in rows))) > 1:
            first, second = map(shape_text, shapes[:2])
            raise InputError(f"Node {origin(self._node)!r} fails: it cannot stack rows of shapes {first} and {second}.")
        return np.stack(rows)


class _MapRunner(_LoopRunner):
    """For a loop that `rounds.split` has cut in two."""

    def __init__(self, segment: Segment, bodies: Mapping[str, Runner]) -> None:
        super().__init__(segment, bodies)
        self._work = SideBySide(bodies["work"])

    def _rows(self, carried: list[np.ndarray], captured: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        def inputs() -> Iterator[list[np.ndarray]]:
            go: Any = True
            while go:
                yield [*carried, *captured]
                go, *carried[:] = self.bodies["advance"]([*carried, *captured])

        return iter(self._work(inputs()))
