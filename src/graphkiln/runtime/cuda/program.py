"""A segment for one set of shapes: one CUDA graph, and the copies on either side of it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import torch

from graphkiln.errors import InputError
from graphkiln.runtime.cores import usable_cores
from graphkiln.runtime.cuda.device.interface import Copy, Device, Placed, Replay, rounded_up
from graphkiln.runtime.cuda.fusion import Fused
from graphkiln.runtime.cuda.kernels.checks import checks_of
from graphkiln.runtime.cuda.kernels.tactic import FAULTS, Tactic
from graphkiln.runtime.cuda.memory import Memory
from graphkiln.runtime.cuda.schedule import Schedule
from graphkiln.runtime.pictures.reading import Pictures

_DIRECT = range(256 << 10, 8 << 20)
"""The bytes of an input that the driver stages faster than we do, as it sends one part while it copies the next."""
_LEAST_SHARE = 2 << 20  # bytes that are worth waking a thread for
_COPYING_THREADS = 8
_COPIERS = ThreadPoolExecutor(_COPYING_THREADS - 1, "graphkiln-copy")


class Program:
    def __init__(self, fused: Fused, tactics: Sequence[Tactic], device: Device, memory: Memory) -> None:
        schedule = Schedule(fused, [tactic.scratch for tactic in tactics])
        self._device, self._memory, self._arena = device, memory, memory.arena(schedule.nbytes)
        self._address, self._down, self._checks = self._arena.data_ptr(), schedule.down, checks_of(fused.groups)
        self._inputs = [Placed(view, self._arena, schedule.offsets[view.buffer]) for view in fused.inputs]
        self._outputs = [(view.shape, view.dtype, schedule.offsets[view.buffer]) for view in fused.outputs]
        self._faults = (len(self._checks),), np.dtype(np.int64), schedule.offsets[FAULTS]
        self._samplers: dict[int, tuple[torch.Tensor, Replay]] = {}
        steps = schedule.steps(tactics, self._arena, memory.counters(len(tactics)), memory.constants(tactics))
        self.replay = device.record(steps)

    def __call__(self, arrays: Sequence[np.ndarray], rows: int | None = None) -> list[np.ndarray]:
        """With `rows`, the batch is that many, and is padded to the program's."""
        staging = self._memory.staging.take(self._down.stop)
        try:
            copies, replays = self._staged(arrays, staging)
            self._device.run(copies, replays, (self._address + self._down.start, staging[self._down]))
            if self._checks and (faults := self._faults_in(staging)).any():
                first = faults.nonzero()[0][0]
                raise InputError(self._checks[first].message(faults[first]))
            results = (np.ndarray(shape, dtype, staging, offset) for shape, dtype, offset in self._outputs)
            return [_copy(np.empty_like(each), each) for each in (r if rows is None else r[:rows] for r in results)]
        finally:
            self._memory.staging.give_back(staging)

    def sampler(self, index: int, pictures: Pictures) -> tuple[Copy, Replay]:
        """What fills that input. It is recorded again only for more bytes than any call has had."""
        found = self._samplers.get(index)
        if found is None or len(found[0]) < len(pictures.block):
            block = self._memory.block_for(pictures, index)
            replay = self._memory.sampler(pictures.sampling).record(block, self._inputs[index])
            self._samplers[index] = found = block, replay
        return (found[0].data_ptr(), pictures.block), found[1]

    def _staged(self, arrays: Sequence[np.ndarray], staging: np.ndarray) -> tuple[list[Copy], list[Replay]]:
        """The staging memory has the layout of the arena's start, so neighbours go up in one copy."""
        copies, replays, start = list[Copy](), list[Replay](), 0
        for index, (array, placed) in enumerate(zip(arrays, self._inputs, strict=True)):
            if isinstance(array, Pictures) or self._goes_directly(array, placed):
                if isinstance(array, Pictures):
                    copy, replay = self.sampler(index, array)
                    replays.append(replay)
                else:
                    copy = self._address + placed.start, array
                copies += [copy, (self._address + start, staging[start : placed.start])]
                start = placed.start + rounded_up(placed.view.buffer.nbytes)
                continue
            place = np.ndarray(placed.view.shape, placed.view.dtype, staging, placed.start)
            if array.shape == place.shape:
                _copy(place, array)
            else:
                _copy(place[: len(array)], array)
                if self._checks:  # padding must not fail where the real rows pass
                    place[len(array) :] = array[0]
        if self._checks:
            self._faults_in(staging).fill(0)
        copies.append((self._address + start, staging[start : self._faults[2] + 8 * len(self._checks)]))
        return [copy for copy in copies if copy[1].size], [*replays, self.replay]

    def _goes_directly(self, array: np.ndarray, placed: Placed) -> bool:
        """That holds up other calls, so on a busy GPU an input is staged, which overlaps with their work."""
        if array.nbytes not in _DIRECT or self._device.is_busy or not array.flags.c_contiguous:
            return False
        return array.dtype == placed.view.dtype and (array.shape == placed.view.shape or not self._checks)

    def _faults_in(self, staging: np.ndarray) -> np.ndarray:
        return np.ndarray(*self._faults[:2], staging, self._faults[2])


def _copy(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """One core copies more slowly than the bus, and for a large batch more slowly than the GPU computes."""
    count = min(source.nbytes // _LEAST_SHARE, _COPYING_THREADS, usable_cores())
    if count < 2 or not source.flags.c_contiguous:
        target[...] = source
        return target
    first, *others = zip(*(np.array_split(each.reshape(-1), count) for each in (target, source)), strict=True)
    jobs = [_COPIERS.submit(np.copyto, to, part) for to, part in others]
    np.copyto(first[0], first[1])
    wait(jobs)
    return target
