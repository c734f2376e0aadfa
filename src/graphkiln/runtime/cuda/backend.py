"""The CUDA back end, as the executor sees it."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Graph, Node

from graphkiln.ir.replay import Known
from graphkiln.runtime.backend import Runner
from graphkiln.runtime.cuda.device.interface import Device
from graphkiln.runtime.cuda.fusion import Fused, fuse
from graphkiln.runtime.cuda.kernels.checks import number_checks
from graphkiln.runtime.cuda.memory import Memory
from graphkiln.runtime.cuda.profile import KernelTime, kernel_time
from graphkiln.runtime.cuda.program import Program
from graphkiln.runtime.cuda.rules import specialise
from graphkiln.runtime.cuda.runner import CudaRunner
from graphkiln.runtime.cuda.store import Store
from graphkiln.runtime.cuda.support import objection
from graphkiln.runtime.cuda.tuning import Tuner


class CudaBackend:
    def __init__(self, precision: str, *, interpreted: bool) -> None:
        self.store = Store()
        self.device = _open_device(self.store, precision, interpreted)
        self.name, self.uses_tf32 = self.device.name, self.device.target.tf32
        self._memory = Memory(self.device)
        self.tuner = Tuner(self.device, self._memory, self.store)

    def objection(self, node: Node) -> str | None:
        return objection(node, self.device.target)

    def runner(self, graph: Graph) -> CudaRunner:
        return CudaRunner(graph, self._program)

    def profile(self, runner: Runner, arrays: Sequence[np.ndarray]) -> tuple[float, list[KernelTime]] | None:
        """The milliseconds on the device, and each kernel's. None if the runner takes these arrays elsewhere."""
        if not isinstance(runner, CudaRunner) or not (program := runner.program(known := runner.padded(arrays)[0])):
            return None
        fused, kernels = self.fused(runner.graph, known), []
        for group, tactic in zip(fused.groups, self.tuner.choose(fused), strict=True):
            [seconds] = self.tuner.seconds_alone(group, [tactic])
            kernels.append(kernel_time(group, tactic.name, seconds, self.device.target))
        return self.tuner.seconds(program.replay) * 1000, kernels

    def fused(self, graph: Graph, known: Sequence[Known]) -> Fused:
        fused = fuse(specialise(graph, known, self.device.target))
        number_checks(fused.groups)
        return fused

    def _program(self, graph: Graph, known: Sequence[Known]) -> Program:
        fused = self.fused(graph, known)
        return Program(fused, self.tuner.choose(fused), self.device, self._memory)


def _open_device(store: Store, precision: str, interpreted: bool) -> Device:
    if interpreted:
        from graphkiln.runtime.cuda.device.interpreter import Interpreter

        return Interpreter()
    from graphkiln.runtime.cuda.device.gpu import Gpu

    return Gpu(store, tf32=precision != "fp32")
