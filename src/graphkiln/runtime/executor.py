"""Run a plan's segments in order. One executor serves every back end."""

import functools
from collections.abc import Sequence

import numpy as np
from onnx_ir import Graph, Node

from graphkiln.errors import InputError
from graphkiln.ir import groups
from graphkiln.ir.effects import WRITE_STATE, has_effect, only_checks
from graphkiln.ir.replay import cut, needed_for
from graphkiln.ir.values import operands
from graphkiln.runtime.backend import Accelerator, Runner, TakesPictures
from graphkiln.runtime.cpu import CpuRunner
from graphkiln.runtime.cpu.weights import lay_out
from graphkiln.runtime.host import HostRunner
from graphkiln.runtime.host.checks import CheckError
from graphkiln.runtime.host.state import State
from graphkiln.runtime.pictures.batching import is_single
from graphkiln.runtime.pictures.reading import PictureReader
from graphkiln.runtime.placement import CPU, PYTHON
from graphkiln.runtime.plan import Plan, Segment, make_plan
from graphkiln.runtime.steps import step_runner
from graphkiln.runtime.wiring import Wiring


class Executor:
    def __init__(
        self, graph: Graph, accelerator: Accelerator | None, plan: Plan | None = None, *, is_round: bool = False
    ) -> None:
        """`is_round` tells that other rounds of its loop run beside it, and so already fill the cores."""
        self._is_round = is_round
        self.accelerator = accelerator
        if accelerator is None and plan is None:
            lay_out(graph)
        self.plan = plan or make_plan(graph, accelerator)
        self.runners = [self._runner(segment) for segment in self.plan.segments]
        results = self.plan.results
        steps = [(segment.inputs, segment.outputs) for segment in self.plan.segments]
        self._wiring = Wiring(self.plan.graph.inputs, steps, results)
        # The caller owns each output, so none may be an input, a constant or another output.
        self._copied = [at for at, value in enumerate(results) if value.producer() is None or value in results[:at]]
        self._is_one_segment = steps == [(list(self.plan.graph.inputs), results)]
        self._checks = _Checks(graph)
        self.state = State() if any(node.op_type == WRITE_STATE for node in graph) else None
        """Calls change it only within `state.call()`, so trials and warm-ups leave no mark."""

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return self.run_segments(arrays)
        except CheckError:
            raise
        except InputError:
            self._checks.raise_first_failure(arrays)
            raise

    def run_segments(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._is_one_segment:
            return self.runners[0](arrays)
        wiring = self._wiring
        values = [*wiring.constants, *arrays]
        for index, places in enumerate(wiring.operands):
            values += self.runners[index]([values[place] for place in places])
        results = [values[place] for place in wiring.results]
        for index in self._copied:
            results[index] = results[index].copy()
        return results

    def _runner(self, segment: Segment) -> Runner:
        if segment.bodies:
            is_round, plans = self._is_round or "work" in segment.bodies, segment.bodies.items()
            bodies = {name: Executor(plan.graph, self.accelerator, plan, is_round=is_round) for name, plan in plans}
            return step_runner(segment, bodies)
        if sampling := segment.sampling:
            assert isinstance(self.accelerator, TakesPictures)
            taps, plain = (Executor(graph, None, is_round=True) for graph in (sampling.taps, sampling.plain))
            pool = self.accelerator.accept_pictures(sampling)
            return PictureReader(sampling, taps.run_segments, plain, pool, is_single=is_single(segment.nodes[0]))
        if segment.where == CPU:
            is_light = self._is_round and not any(node.op_type in groups.HEAVY for node in segment.graph.all_nodes())
            return CpuRunner(segment.graph, threads=1 if is_light else 0)
        if segment.where == PYTHON:
            return HostRunner(segment.graph)
        assert self.accelerator is not None
        return self.accelerator.runner(segment.graph)


class _Checks:
    """Checks run late, so as not to cut the work in pieces, and a node that one of them guards may fail first.

    The check's message is the better one. So after a failure, the checks are run with no more than they need.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes = _repeatable_checks(graph)
        self._executor = functools.lru_cache(maxsize=2)(self._executor_of_first)

    def raise_first_failure(self, arrays: Sequence[np.ndarray]) -> None:
        passing, failing = 0, len(self._nodes) + 1
        count = len(self._nodes)
        while count > passing:  # by halves, since a later check may itself need a node that an earlier one guards
            try:
                self._executor(count).run_segments(arrays)
                passing = count
            except CheckError as error:
                raise error from None
            except InputError:
                failing = count
            count = (passing + failing) // 2

    def _executor_of_first(self, count: int) -> Executor:
        return Executor(cut(needed_for(self._graph, self._nodes[:count]), self._graph.inputs, []), None)


def _repeatable_checks(graph: Graph) -> list[Node]:
    """Those that need no node with a lasting effect."""
    if not any(map(only_checks, graph)):
        return []
    lasting: set[Node] = set()
    for node in graph:
        if (has_effect(node) and not only_checks(node)) or any(each.producer() in lasting for each in operands(node)):
            lasting.add(node)
    return [node for node in graph if only_checks(node) and node not in lasting]
