"""Time an engine, and show where a call's time goes."""

import time
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.engine.batches import usual_batch
from graphkiln.engine.engine import Engine
from graphkiln.errors import InputError, counted
from graphkiln.ir.lineage import with_bodies
from graphkiln.ir.values import HOST, origin
from graphkiln.runtime.backend import Runner
from graphkiln.runtime.cpu.profile import node_ms
from graphkiln.runtime.placement import CPU
from graphkiln.runtime.plan import Segment
from graphkiln.samples import Arrays, Samples
from graphkiln.samples.probes import random_inputs
from graphkiln.samples.stream import row_inputs, with_rows
from graphkiln.signature import shape_text

if TYPE_CHECKING:
    from graphkiln.runtime.cuda.profile import KernelTime

_FEWEST_CALLS = 5
_KERNELS_SHOWN = 12
_NODES_SHOWN = 5
_WORTH_A_PROFILE = 0.2  # of a call's time


@dataclass(frozen=True)
class StepTime:
    where: str
    what: str
    ms: float
    device_ms: float | None = None
    """On a GPU, the kernels' share. The rest is copies to and from it."""
    kernels: Sequence["KernelTime"] = field(default_factory=tuple)
    nodes: Mapping[str, float] = field(default_factory=dict)
    """On the CPU, the milliseconds of each TensorFlow node, with the slowest first."""

    def lines(self) -> list[str]:
        lines = [f"{self.ms:9.3f} ms  {self.where}: {self.what}"]
        if self.device_ms is None:
            return lines + [f"{ms:13.3f} ms  {name!r}" for name, ms in list(self.nodes.items())[:_NODES_SHOWN]]
        lines += [f"{max(self.ms - self.device_ms, 0):13.3f} ms  copies and launch"]
        lines += [f"{self.device_ms:13.3f} ms  {counted(self.kernels, 'kernel')}; the slowest, each timed alone:"]
        for each in sorted(self.kernels, key=lambda each: -each.ms)[:_KERNELS_SHOWN]:
            lines += [f"{each.ms:17.4f} ms  floor {each.floor_ms:.4f} ({each.limit})  {each.node!r}: {each.ops}"]
        if 2 * len(small := [each for each in self.kernels if each.limit == "launch"]) > len(self.kernels):
            lines += [
                f"    {len(small)} are too small to fill the GPU: a larger batch gains more than a lower precision."
            ]
        return lines


@dataclass(frozen=True)
class Timing:
    device: str
    precision: str
    shapes: dict[str, tuple[int, ...]]
    calls: int
    median_ms: float
    p99_ms: float
    steps: list[StepTime]

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        shapes = ", ".join(f"{name!r} {shape_text(shape)}" for name, shape in self.shapes.items())
        times = f"Median {self.median_ms:.3f} ms, p99 {self.p99_ms:.3f} ms, over {self.calls:,} calls."
        steps = (line for step in self.steps for line in step.lines())
        return [f"On {self.device} in {self.precision}, with {shapes or 'no inputs'}.", times, *steps]


def timed_inputs(engine: Engine, samples: Samples | None, batch: int | None) -> Arrays:
    """With no `batch`: the samples' first call, cut as `run` would cut it, or else the smallest batch of the ranges."""
    if samples is None:
        ranges = {
            name: replace(each, largest=each.smallest[:1] + each.largest[1:]) for name, each in engine.ranges.items()
        }
        call = random_inputs(engine.inputs, ranges)
    else:
        call = next(samples.calls())
    if len(rows := {len(call[name]) for name in row_inputs(engine.inputs, call)}) != 1 or 0 in rows:
        if batch:
            raise InputError("--batch needs inputs whose first dimension is free, and the same in each.")
        return call
    if samples and batch:
        samples.in_rows = True
        call = next(samples.batches([batch])).inputs
    elif samples and engine.runs_rows_apart:
        batch = min(rows.pop(), usual_batch(engine))
    return with_rows(engine.inputs, call, range(batch)) if batch else call


def measure(engine: Engine, inputs: Mapping[str, Any], seconds: float) -> Timing:
    """Whole calls are timed first, as a user would see them, and then each step of the plan."""
    engine.prepare_for(inputs)
    totals = _times(lambda: engine.run(inputs), seconds)
    watched, executor = copy(engine), copy(engine.executor)
    watches = [_Stopwatch(runner) for runner in executor.runners]
    watched.executor, executor.runners = executor, list(watches)
    _times(lambda: watched.run(inputs), seconds / 4)
    median, p99 = np.percentile(totals, [50, 99]).tolist()
    steps = [_step_time(engine, *each, median) for each in zip(executor.plan.segments, watches, strict=True)]
    shapes = {name: np.shape(array) for name, array in inputs.items()}
    return Timing(engine.device, engine.precision, shapes, len(totals), median, p99, steps)


class _Stopwatch:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.times: list[float] = []

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.arrays, start = arrays, time.perf_counter()
        results = self.runner(arrays)
        self.times.append((time.perf_counter() - start) * 1000)
        return results


def _step_time(engine: Engine, segment: Segment, watch: _Stopwatch, call_ms: float) -> StepTime:
    names = list(dict.fromkeys(filter(None, map(origin, segment.nodes)))) or [""]
    what = repr(names[0]) if len(names) == 1 else f"{counted(names, 'node')}, from {names[0]!r} to {names[-1]!r}"
    if host_ops := {each.op_type: None for node in segment.nodes for each in with_bodies(node) if each.domain == HOST}:
        what += f", with {', '.join(host_ops)}"
    step = StepTime(segment.where, what, float(np.median(watch.times)))
    if profile := engine.accelerator and engine.accelerator.profile(watch.runner, watch.arrays):
        return replace(step, device_ms=profile[0], kernels=profile[1])
    if segment.where == CPU and not segment.bodies and len(names) > 1 and step.ms > _WORTH_A_PROFILE * call_ms:
        nodes = node_ms(segment.graph, watch.arrays).most_common()
        return replace(step, nodes={name: ms for name, ms in nodes if name})
    return step


def _times(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < _FEWEST_CALLS:
        call()
        times.append((time.perf_counter() - start) * 1000)
    return times
