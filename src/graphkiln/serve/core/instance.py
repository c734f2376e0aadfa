"""An engine as the server runs it: compiled for the shapes that will come, with each of its steps timed."""

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import perf_counter_ns

import numpy as np

from graphkiln.engine import Engine
from graphkiln.errors import DeviceError, InputError
from graphkiln.ir.effects import has_effect, only_checks
from graphkiln.runtime.backend import Runner
from graphkiln.serve.core.batching import Arrays
from graphkiln.serve.core.interface import blank_inputs, filled
from graphkiln.signature import STRING, Shape, ShapeRange, TensorSpec

_MAX_BATCH_BYTES = 256 << 20
_MAX_UNBUCKETED_ROWS = 8  # Where rows may mix, a batch cannot be padded, and each size is compiled apart.

_current = threading.local()


class Instance:
    def __init__(self, engine: Engine, specs: Mapping[str, TensorSpec], max_rows: int) -> None:
        """`specs` are the engine's inputs, with any sizes that a config fixes."""
        self.engine = engine
        self._max_rows = max(max_rows, 1)
        self.has_state = any(has_effect(node) and not only_checks(node) for node in engine.executor.plan.graph)
        """Whether a run can change later answers, so that only those that clients ask for may take place."""
        self.max_joined_rows = 0
        if engine.runs_rows_apart and not self.has_state:
            self.max_joined_rows = self._rows_for({name: spec.shape or () for name, spec in specs.items()})
        has_strings = any(spec.dtype == STRING for spec in specs.values())
        # Where rows are proved apart, no shape and no loop depends on the values.
        self.time_follows_shapes = self.max_joined_rows > 0 and engine.device == "cpu" and not has_strings
        self._prepared: set[tuple[Shape, ...]] = set()
        shapes = {name: spec.shape for name, spec in specs.items() if spec.shape is not None}
        if len(shapes) == len(specs) and not any(None in shape[1:] for shape in shapes.values()):
            self._prepare(shapes)
        engine.prepare()  # for its own ranges. From now on, no call waits for the compiler.
        self._probe: Arrays | None = None
        if not self.has_state:
            with suppress(InputError):  # A sound model may refuse blanks: an empty string is no JPEG.
                engine.run(blanks := blank_inputs(specs))
                self._probe = blanks
        self.takes_blanks = self._probe is not None
        _time_steps(engine)

    def run(self, inputs: Arrays, steps: list[tuple[str, int]]) -> Arrays:
        _current.steps = steps
        return self.engine.run(inputs)

    @property
    def is_untuned(self) -> bool:
        """Whether no kernels are compiled for any request, since nothing says what shapes will come."""
        return self.engine.device != "cpu" and not (self._prepared or self.engine.ranges)

    def warm_with(self, inputs: Arrays) -> None:
        """Run a real request, and prepare for others that differ from it only in their number of rows."""
        if self.engine.batchable:
            self._prepare({name: (None, *array.shape[1:]) for name, array in inputs.items()})
        self.engine.prepare_for(inputs)
        self._probe = None if self.has_state else inputs

    def is_healthy(self) -> bool:
        """Whether inputs that ran before still do. A GPU recovers from a lack of memory, but not from a fault."""
        try:
            if self._probe is not None:
                self.run(self._probe, [])
        except DeviceError:
            return False
        return True

    def _rows_for(self, shapes: Mapping[str, Shape]) -> int:
        row_bytes = sum(
            math.prod(filled(shapes[name][1:], 1)) * spec.dtype.itemsize for name, spec in self.engine.inputs.items()
        )
        rows = min(self._max_rows, max(_MAX_BATCH_BYTES // max(row_bytes, 1), 1))
        return rows if self.engine.runs_rows_apart else min(rows, _MAX_UNBUCKETED_ROWS)

    def _prepare(self, shapes: Mapping[str, Shape]) -> None:
        if (key := tuple(shapes.values())) not in self._prepared:
            self._prepared.add(key)
            rows = self._rows_for(shapes)
            self.engine.prepare(
                {name: ShapeRange(filled(shape, 1), filled(shape, rows)) for name, shape in shapes.items()}
            )


def _time_steps(engine: Engine) -> None:
    def timed(name: str, runner: Runner) -> Runner:
        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            started = perf_counter_ns()
            results = runner(arrays)
            getattr(_current, "steps", []).append((name, perf_counter_ns() - started))
            return results

        return run

    executor = engine.executor
    steps = enumerate(zip(executor.plan.segments, executor.runners, strict=True), start=1)
    executor.runners = [timed(f"{number} {segment.where}", runner) for number, (segment, runner) in steps]
