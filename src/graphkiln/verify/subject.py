"""A model under examination: run it, feed it probes, and look at the tensors inside it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
from onnx_ir import Value

from graphkiln.errors import InputError, ModelError
from graphkiln.ir import Model
from graphkiln.ir.effects import STATEFUL_IN_TENSORFLOW, has_effect, only_checks
from graphkiln.ir.lineage import downstream, upstream, with_bodies
from graphkiln.ir.replay import cut
from graphkiln.ir.values import dtype_of, is_float
from graphkiln.runtime.executor import Executor
from graphkiln.samples import Arrays
from graphkiln.samples.probes import USUAL_SPANS, Shapes, Span, likely_shapes, may_never_end, probe
from graphkiln.samples.stream import row_inputs, with_rows
from graphkiln.signature import ShapeRange

_RANDOM = ("Multinomial", "Random", "TruncatedNormal", STATEFUL_IN_TENSORFLOW)


class Subject:
    """Its calls leave no mark on a model's state."""

    def __init__(self, model: Model, ranges: Mapping[str, ShapeRange], executor: Executor | None = None) -> None:
        """With no `executor`, it runs on the CPU."""
        self.model, self.graph, self.ranges = model, model.graph, ranges
        self.specs = model.signature.inputs
        self.outputs = dict(zip(model.signature.outputs, model.graph.outputs, strict=True))
        self._executor, self._accelerator = executor, executor.accelerator if executor else None
        self.why_no_probes = "only the data ends one of its loops" if may_never_end(model) else ""

    @property
    def is_stateful(self) -> bool:
        return any(has_effect(node) and not only_checks(node) for node in self.graph)

    @cached_property
    def random(self) -> set[Value]:
        """The values that may differ between two calls with the same inputs."""
        drawing = (node for node in self.graph if any(each.op_type.startswith(_RANDOM) for each in with_bodies(node)))
        return downstream(self.graph, (value for node in drawing for value in node.outputs))

    def run(self, inputs: Arrays) -> Arrays:
        self._executor = self._executor or Executor(self.graph, None)
        try:
            return dict(zip(self.outputs, self._executor(self.model.signature.arrange(inputs)), strict=True))
        except ModelError as error:  # a GPU finds out that shapes do not fit as it builds kernels
            raise InputError(str(error)) from None

    def tap(self, values: Sequence[Value]) -> Callable[[Arrays], dict[Value, np.ndarray]]:
        """What gives these tensors for some inputs."""
        executor = Executor(cut(upstream(self.graph, values), self.graph.inputs, values), self._accelerator)
        return lambda inputs: dict(zip(values, executor(self.model.signature.arrange(inputs)), strict=True))

    @cached_property
    def data(self) -> set[Value]:
        """The values whose elements depend on the inputs'."""
        return downstream(self.graph, self.graph.inputs)

    def numbers_behind(self, results: Iterable[Value]) -> list[Value]:
        """The numeric tensors between the inputs and `results`, in order."""
        values = (value for node in upstream(self.graph, results) for value in node.outputs if value in self.data)
        return [value for value in values if is_float(value) or dtype_of(value).kind in "biu"]

    def runnable_shapes(self) -> Iterator[Shapes]:
        """Each differs from those before it in more than its batch."""
        found = []
        for shapes in () if may_never_end(self.model) else likely_shapes(self.model, self.ranges):
            if (rows := [shape[1:] for shape in shapes.values()]) not in found:
                try:
                    self.run(probe(self.model, shapes, USUAL_SPANS[1], 0))
                except InputError as error:
                    self.why_no_probes = self.why_no_probes or f"it refuses them ({str(error)[:200].rstrip('.')})"
                else:
                    found.append(rows)
                    yield shapes

    @cached_property
    def probe_shapes(self) -> Shapes | None:
        return next(self.runnable_shapes(), None)

    def probes(self, spans: Iterable[Span], seed: int = 0) -> Iterator[Arrays]:
        """One for each span. The model may refuse some."""
        if self.probe_shapes is not None:
            for number, span in enumerate(spans, seed):
                yield probe(self.model, self.probe_shapes, span, number)

    def has_rows(self, call: Arrays) -> bool:
        """Whether the first dimension is a batch: for 1 and for 2 rows, every output has as many."""
        if not (names := row_inputs(self.specs, call)) or len({len(call[name]) for name in names} - {0}) != 1:
            return False
        with suppress(InputError):
            answers = ((count, self.run(with_rows(self.specs, call, range(count)))) for count in (1, 2))
            return all(array.shape[:1] == (count,) for count, each in answers for array in each.values())
        return False


def answered(run: Callable[[Arrays], dict], calls: Iterable[Arrays]) -> Iterator[tuple[Arrays, dict]]:
    """Each probe that the model takes, with its answers."""
    for call in calls:
        try:
            answers = run(call)
        except InputError:
            continue
        yield call, answers


def as_floats(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1).astype(np.float64)
    return array.astype(np.float64)


def are_alike(first: np.ndarray, second: np.ndarray, tolerance: float = 1e-5) -> bool:
    """Element by element, so that two small probabilities differ."""
    if first.shape != second.shape or first.dtype.kind in "biuO":
        return np.array_equal(first, second)
    return np.allclose(as_floats(first), as_floats(second), tolerance, 1e-35, equal_nan=True)
