"""Time several things by turns, so that a busy machine slows them all alike."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence

from graphkiln.ir.values import origin
from graphkiln.runtime.cpu import profile as cpu
from graphkiln.runtime.executor import Executor
from graphkiln.runtime.placement import CPU
from graphkiln.samples import Arrays
from graphkiln.verify.subject import Subject

_ROUNDS = 3
_SECONDS_A_TURN = 0.15
_MOST_CALLS_A_TURN = 10


def timer(subject: Subject, inputs: Arrays) -> Callable[[], float]:
    def seconds() -> float:
        started = time.perf_counter()
        subject.run(inputs)
        return time.perf_counter() - started

    return seconds


def median_ms(timers: Sequence[Callable[[], float]]) -> list[float]:
    """Each timer makes one call, and gives its seconds."""
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(_ROUNDS):
        for seconds, taken in zip(timers, times, strict=True):
            turn = [seconds()]
            while len(turn) < _MOST_CALLS_A_TURN and sum(turn) < _SECONDS_A_TURN:
                turn.append(seconds())
            taken += turn
    return [1000 * statistics.median(taken) for taken in times]


def node_ms(executor: Executor, arrays: Sequence) -> Counter[str]:
    """By TensorFlow node. A fused kernel counts for one of its nodes, and a step in Python for its first."""
    plan, times = executor.plan, Counter[str]()
    values = dict(zip(plan.graph.inputs, arrays, strict=True))
    for segment, runner in zip(plan.segments, executor.runners, strict=True):
        given, started = [values[each] for each in segment.inputs], time.perf_counter()
        values.update(zip(segment.outputs, runner(given), strict=True))
        whole = 1000 * (time.perf_counter() - started)
        if segment.where == CPU and not segment.bodies:
            times.update(cpu.node_ms(segment.graph, given))
        elif profile := executor.accelerator and executor.accelerator.profile(runner, given):  # type: ignore[attr-defined]
            for kernel in profile[1]:
                times.update({kernel.node: kernel.ms})
        else:
            times.update({origin(segment.nodes[0]): whole})
    return times
