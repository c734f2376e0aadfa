"""The CUDA back end, as the executor and the engine see it."""

import logging
import weakref
from collections.abc import Mapping, Sequence

import numpy as np
from onnx_ir import Graph, Node

from graphkiln.runtime.backend import Runner
from graphkiln.runtime.cuda.device.interface import Device
from graphkiln.runtime.cuda.profile import KernelTime, kernel_time, sampling_time
from graphkiln.runtime.cuda.runner import CudaRunner
from graphkiln.runtime.cuda.store import Store
from graphkiln.runtime.cuda.support import objection
from graphkiln.runtime.cuda.workshop import Workshop
from graphkiln.runtime.pictures.reading import Pictures
from graphkiln.runtime.pictures.tracing import Sampling
from graphkiln.runtime.pool import Pool

_CARD = "card"

log = logging.getLogger(__name__)


class CudaBackend:
    def __init__(self, precision: str, *, interpreted: bool, own_kernels: bool) -> None:
        self._store = Store()
        self.device = _open_device(self._store, precision, interpreted, own_kernels)
        self.name, self.uses_tf32 = self.device.name, self.device.target.tf32
        self.workshop = Workshop(self.device, self._store)
        self._runners: weakref.WeakSet[CudaRunner] = weakref.WeakSet()
        self._pinned = Pool(self.device.pinned)

    def objection(self, node: Node) -> str | None:
        return objection(node, self.device.target)

    def runner(self, graph: Graph) -> CudaRunner:
        self._runners.add(runner := CudaRunner(graph, self.workshop))
        return runner

    def accept_pictures(self, sampling: Sampling) -> Pool:
        self._store.mark_in_use(kernel.digest for kernel in self.workshop.memory.sampler(sampling).kernels)
        return self._pinned

    def prepare(self, batch: int) -> None:
        """The segments that need no real input to know their shapes."""
        for runner in list(self._runners):
            runner.prepare(batch)

    def enter_service(self) -> None:
        """From now on, no call waits for the compiler or the tuner."""
        self.workshop.is_in_service = True
        for pool in (self.workshop.memory.staging, self._pinned):
            pool.add_spares()

    def adopt(self, kernels: Mapping[str, bytes]) -> None:
        """Take what `kernels` gave when an engine was saved."""
        self._store.adopt(kernels)
        if kernels:
            self.enter_service()
        if (card := kernels.get(_CARD)) and card.decode() != self.device.target.name:
            log.warning(
                "The engine was tuned on %s, so it is tuned again for %s.", card.decode(), self.device.target.name
            )

    def kernels(self) -> dict[str, bytes]:
        """The compiled kernels in use, and the tuner's choices."""
        in_use = self._store.in_use()
        return in_use and in_use | {_CARD: self.device.target.name.encode()}

    def profile(self, runner: Runner, arrays: Sequence[np.ndarray]) -> tuple[float, list[KernelTime]] | None:
        """The milliseconds on the device, and each kernel's. None if the runner takes these arrays elsewhere."""
        if not isinstance(runner, CudaRunner):
            return None
        program, known = runner.program_for(arrays)
        if program is None:
            return None
        tuner, fused, kernels = self.workshop.tuner, self.workshop.fused(runner.graph, known), []
        for group, tactic in zip(fused.groups, tuner.choose(fused), strict=True):
            [seconds] = tuner.seconds_alone(group, [tactic])
            kernels.append(kernel_time(group, tactic.name, seconds, self.device.target))
        total = tuner.seconds(program.replay)
        for index, pictures in enumerate(arrays):
            if isinstance(pictures, Pictures):
                up, replay = program.sampler(index, pictures)
                self.device.run([up], [], (up[0], pictures.block[:1]))
                total += (seconds := tuner.seconds(replay))
                kernels.insert(0, sampling_time(pictures, seconds, self.device.target))
        return total * 1000, kernels


def _open_device(store: Store, precision: str, interpreted: bool, own_kernels: bool) -> Device:
    if interpreted:
        from graphkiln.runtime.cuda.device.interpreter import Interpreter

        return Interpreter(own_kernels=own_kernels)
    from graphkiln.runtime.cuda.device.gpu import Gpu

    return Gpu(store, tf32=precision != "fp32", own_kernels=own_kernels)
