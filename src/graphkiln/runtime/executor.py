"""Run a plan's segments in order. One executor serves every back end."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Graph

from graphkiln.runtime.backend import Accelerator, Runner
from graphkiln.runtime.cpu import CpuRunner
from graphkiln.runtime.host import HostRunner
from graphkiln.runtime.placement import CPU, PYTHON
from graphkiln.runtime.plan import Segment, make_plan


class Executor:
    def __init__(self, graph: Graph, accelerator: Accelerator | None) -> None:
        self.accelerator = accelerator
        self.plan = make_plan(graph, accelerator)
        self.runners = [self._runner(segment) for segment in self.plan.segments]

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = dict(zip(self.plan.graph.inputs, arrays, strict=True))
        for segment, runner in zip(self.plan.segments, self.runners, strict=True):
            values.update(zip(segment.outputs, runner([values[each] for each in segment.inputs]), strict=True))
        return [values[each] for each in self.plan.graph.outputs]

    def _runner(self, segment: Segment) -> Runner:
        if segment.where == CPU:
            return CpuRunner(segment.graph)
        if segment.where == PYTHON:
            return HostRunner(segment.graph)
        assert self.accelerator is not None
        return self.accelerator.runner(segment.graph)
