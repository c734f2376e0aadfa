"""A segment for one set of shapes: one CUDA graph, and the copies on either side of it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from graphkiln.errors import InputError
from graphkiln.runtime.cuda.device.interface import Device
from graphkiln.runtime.cuda.fusion import Fused
from graphkiln.runtime.cuda.kernels.checks import checks_of
from graphkiln.runtime.cuda.kernels.tactic import FAULTS, Tactic
from graphkiln.runtime.cuda.memory import Memory
from graphkiln.runtime.cuda.schedule import Schedule

_LEAST_SHARE = 1 << 20  # bytes that are worth waking a thread for
_COPYING_THREADS = 4
_COPIERS = ThreadPoolExecutor(_COPYING_THREADS - 1, "graphkiln-copy")


class Program:
    def __init__(self, fused: Fused, tactics: Sequence[Tactic], device: Device, memory: Memory) -> None:
        schedule = Schedule(fused, [tactic.scratch for tactic in tactics])
        self._device, self._arena = device, memory.arena(schedule.nbytes)
        self._up, self._down, self._checks = schedule.up, schedule.down, checks_of(fused.groups)
        self._inputs, self._outputs = (
            [(view.shape, view.dtype, schedule.offsets[view.buffer]) for view in side]
            for side in (fused.inputs, fused.outputs)
        )
        self._faults = (len(self._checks),), np.dtype(np.int64), schedule.offsets[FAULTS]
        steps = schedule.steps(tactics, self._arena, memory.counters(len(tactics)), memory.constants(tactics))
        self.replay = device.record(steps)

    def __call__(self, arrays: Sequence[np.ndarray], rows: int | None = None) -> list[np.ndarray]:
        """With `rows`, the batch is that many, and is padded to the program's."""
        with self._device.staging(self._down.stop) as staging:
            for array, (shape, dtype, offset) in zip(arrays, self._inputs, strict=True):
                place = np.ndarray(shape, dtype, staging, offset)
                if array.shape == shape:
                    _copy(place, array)
                else:
                    _copy(place[:rows], array)
                    if self._checks:  # padding must not fail where the real rows pass
                        place[rows:] = array[0]
            faults = np.ndarray(*self._faults[:2], staging, self._faults[2])
            faults.fill(0)
            self._device.run(self.replay, self._arena, staging, self._up, self._down)
            if self._checks and faults.any():
                first = faults.nonzero()[0][0]
                raise InputError(self._checks[first].message(faults[first]))
            results = (np.ndarray(shape, dtype, staging, offset) for shape, dtype, offset in self._outputs)
            return [_copy(np.empty_like(each), each) for each in (r if rows is None else r[:rows] for r in results)]


def _copy(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """One core copies more slowly than the bus, and for a large batch more slowly than the GPU computes."""
    count = min(source.nbytes // _LEAST_SHARE, _COPYING_THREADS)
    if count < 2 or not source.flags.c_contiguous:
        target[...] = source
        return target
    first, *others = zip(*(np.array_split(each.reshape(-1), count) for each in (target, source)), strict=True)
    jobs = [_COPIERS.submit(np.copyto, to, part) for to, part in others]
    np.copyto(first[0], first[1])
    wait(jobs)
    return target
