"""Run a segment on any shapes, with a program for each."""

import functools
import logging
import threading
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from onnx_ir import Graph

from graphkiln.errors import UnsupportedError
from graphkiln.ir.replay import Known
from graphkiln.ir.values import operands, shape_of
from graphkiln.runtime.backend import Runner
from graphkiln.runtime.buckets import bucket_for
from graphkiln.runtime.cpu import CpuRunner
from graphkiln.runtime.cuda.program import Program
from graphkiln.runtime.cuda.rules import EmptyTensorError
from graphkiln.runtime.placement import feeding_geometry, geometry_operands, reads_only_shape
from graphkiln.runtime.rows import rows_stay_apart
from graphkiln.signature import shape_text

_MOST_PROGRAMS = 256

log = logging.getLogger(__name__)


class CudaRunner:
    def __init__(self, graph: Graph, build: Callable[[Graph, Sequence[Known]], Program]) -> None:
        self.graph, self._build = graph, build
        sizing = {value for node in graph for value in geometry_operands(node)}
        sizing.update(v for node in feeding_geometry(graph) if not reads_only_shape(node) for v in operands(node))
        self._is_size = [value in sizing for value in graph.inputs]
        self._is_batched = [
            isinstance((shape_of(value) or [0])[0], str) and value not in sizing for value in graph.inputs
        ]
        self._building = threading.Lock()
        self._ready: dict[Hashable, Runner] = {}
        self._programs: dict[Hashable, Program | None] = {}
        self._proofs: dict[Hashable, bool] = {}

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        key = self._key(known := self._known(arrays))
        if (runner := self._ready.get(key)) is None:
            known, rows = self.padded(arrays)
            program = self.program(known)
            runner = self._on_cpu if program is None else functools.partial(program, rows=rows)
            _remember(self._ready, key, runner)
        return runner(arrays)

    def padded(self, arrays: Sequence[np.ndarray]) -> tuple[list[Known], int | None]:
        """The shapes that a program for `arrays` has, and their batch size if it is padded."""
        known = self._known(arrays)
        batches = {len(array) for array, batched in zip(arrays, self._is_batched, strict=True) if batched}
        if len(batches) != 1 or not (batch := batches.pop()):
            return known, None
        rows = [array.shape[1:] if batched else None for array, batched in zip(arrays, self._is_batched, strict=True)]
        bucket = bucket_for(batch)

        def at(size: int) -> list[Known]:
            return [each if row is None else (size, *row) for each, row in zip(known, rows, strict=True)]

        # Proved even for a batch that fills its bucket, so that a warm-up leaves nothing to do later.
        if (apart := self._proofs.get(key := self._key(at(0)))) is None:
            _remember(self._proofs, key, apart := rows_stay_apart(self.graph, rows, known))
        return (at(bucket), batch) if apart and bucket > batch else (known, None)

    def program(self, known: Sequence[Known]) -> Program | None:
        """None for shapes that the GPU has no kernels for."""
        key = self._key(known)
        with self._building:
            if key not in self._programs:
                try:
                    program = self._build(self.graph, known)
                except EmptyTensorError:
                    program = None
                except UnsupportedError as error:
                    shapes = ", ".join(shape_text(getattr(each, "shape", each)) for each in known)  # type: ignore[arg-type]
                    log.warning("Inputs of shapes %s run on the CPU, since %s.", shapes, error)
                    program = None
                _remember(self._programs, key, program)
            return self._programs[key]

    @functools.cached_property
    def _on_cpu(self) -> Runner:
        return CpuRunner(self.graph)

    def _known(self, arrays: Sequence[np.ndarray]) -> list[Known]:
        return [array if is_size else array.shape for array, is_size in zip(arrays, self._is_size, strict=True)]

    @staticmethod
    def _key(known: Sequence[Known]) -> Hashable:
        return tuple((each.shape, each.tobytes()) if isinstance(each, np.ndarray) else each for each in known)


def _remember(cache: dict, key: Hashable, entry: object) -> None:
    cache[key] = entry
    if len(cache) > _MOST_PROGRAMS:
        cache.pop(next(iter(cache)), None)
