"""Run a segment on any shapes, with a program for each."""

import functools
import logging
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx_ir import Graph

from graphkiln.errors import UnsupportedError
from graphkiln.ir.replay import Known
from graphkiln.ir.values import dtype_of, operands, shape_of
from graphkiln.runtime.backend import Runner
from graphkiln.runtime.buckets import bucket_for
from graphkiln.runtime.cpu import CpuRunner
from graphkiln.runtime.cuda.program import Program
from graphkiln.runtime.cuda.rules import EmptyTensorError
from graphkiln.runtime.cuda.workshop import Workshop
from graphkiln.runtime.placement import feeding_geometry, geometry_operands, reads_only_shape
from graphkiln.runtime.rows import rows_stay_apart

MOST_SHAPES = 256
"""Past this many, the one that was met first is forgotten."""

log = logging.getLogger(__name__)


@dataclass
class _Slot:
    """The best that there is so far for one set of shapes."""

    known: Sequence[Known]
    lock: threading.Lock
    program: Program | None = None
    is_final: bool = False
    """If so with no program, these shapes run on the CPU."""


class CudaRunner:
    def __init__(self, graph: Graph, workshop: Workshop) -> None:
        self.graph, self._workshop = graph, workshop
        sizing = {value for node in graph for value in geometry_operands(node)}
        sizing.update(v for node in feeding_geometry(graph) if not reads_only_shape(node) for v in operands(node))
        self._is_size = [value in sizing for value in graph.inputs]
        self._is_batched = [isinstance((shape_of(v) or [0])[0], str) and v not in sizing for v in graph.inputs]
        self._lock = threading.Lock()
        self._routes: dict[Hashable, tuple[_Slot, int | None]] = {}
        self._slots: dict[Hashable, _Slot] = {}
        self._proofs: dict[Hashable, bool] = {}

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        slot, rows = self._route(arrays)
        program = slot.program if slot.is_final else self._improved(slot)
        return program(arrays, rows) if program else self._on_cpu(list(map(np.asarray, arrays)))

    def program_for(self, arrays: Sequence[np.ndarray]) -> tuple[Program | None, Sequence[Known]]:
        """The tuned program, and the shapes that it is for."""
        self._finish(slot := self._route(arrays)[0])
        return slot.program, slot.known

    def prepare(self, batch: int) -> None:
        """If its shapes are fixed but for the batch. That is how a segment behind a JPEG decoder gets ready."""
        shapes = [shape_of(value) for value in self.graph.inputs]
        if not any(self._is_size) and all(s is not None and all(isinstance(n, int) for n in s[1:]) for s in shapes):
            sizes = ([size if isinstance(size, int) else batch for size in shape or ()] for shape in shapes)
            self.program_for(list(map(np.empty, sizes, map(dtype_of, self.graph.inputs))))

    def _route(self, arrays: Sequence[np.ndarray]) -> tuple[_Slot, int | None]:
        known: list[Known] = [a if is_size else a.shape for a, is_size in zip(arrays, self._is_size, strict=True)]
        if (route := self._routes.get(key := _key(known))) is None:
            known, rows = self._padded(
                arrays, [each.copy() if isinstance(each, np.ndarray) else each for each in known]
            )
            with self._lock:
                slot = self._slots.setdefault(_key(known), _Slot(known, threading.Lock()))
                self._routes[key] = route = slot, rows
                for cache, most in ((self._routes, 8 * MOST_SHAPES), (self._proofs, MOST_SHAPES)):
                    if len(cache) > most:
                        del cache[next(iter(cache))]
                if len(self._slots) > MOST_SHAPES:
                    gone = self._slots.pop(next(iter(self._slots)))
                    self._routes = {key: each for key, each in self._routes.items() if each[0] is not gone}
        return route

    def _padded(self, arrays: Sequence[np.ndarray], known: list[Known]) -> tuple[list[Known], int | None]:
        """The shapes of the program for `arrays`, and their batch size if that has a larger one."""
        batches = {len(array) for array, batched in zip(arrays, self._is_batched, strict=True) if batched}
        if len(batches) != 1 or not (batch := batches.pop()):
            return known, None
        rows = [array.shape[1:] if batched else None for array, batched in zip(arrays, self._is_batched, strict=True)]

        def at(size: int) -> list[Known]:
            return [each if row is None else (size, *row) for each, row in zip(known, rows, strict=True)]

        # Proved even for a batch that fills its bucket, so that a warm-up leaves nothing to do later.
        if (apart := self._proofs.get(key := _key(at(0)))) is None:
            apart = rows_stay_apart(self.graph, rows, known)
            with self._lock:
                self._proofs[key] = apart
        return (at(bucket_for(batch)), batch) if apart and bucket_for(batch) > batch else (known, None)

    def _improved(self, slot: _Slot) -> Program | None:
        if self._workshop.may_wait:
            self._finish(slot)
            return slot.program
        if slot.program is None:
            self._fill(slot, hurry=True)
        if not slot.is_final:
            self._workshop.later(id(slot), functools.partial(self._finish, slot))
        return slot.program

    def _finish(self, slot: _Slot) -> None:
        self._fill(slot, hurry=False)

    def _fill(self, slot: _Slot, *, hurry: bool) -> None:
        with slot.lock:
            if slot.is_final or (hurry and slot.program):
                return
            try:
                slot.program, slot.is_final = self._workshop.program(self.graph, slot.known, hurry=hurry)
            except UnsupportedError as error:
                if not isinstance(error, EmptyTensorError):
                    shapes = ", ".join(str(list(getattr(each, "shape", each))) for each in slot.known)  # type: ignore[arg-type]
                    place = "PyTorch's kernels" if slot.program else "the CPU"
                    log.warning("Inputs of shapes %s run on %s, since %s.", shapes, place, error)
                slot.is_final = True

    @functools.cached_property
    def _on_cpu(self) -> Runner:
        return CpuRunner(self.graph)


def _key(known: Sequence[Any]) -> Hashable:
    return tuple((each.shape, each.tobytes()) if isinstance(each, np.ndarray) else each for each in known)
