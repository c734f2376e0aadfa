"""Times each request's stages, and keeps the counts from which statistics and metrics are drawn."""

import logging
import time
from bisect import bisect_left
from collections import Counter
from time import perf_counter_ns
from typing import Any

from graphkiln.serve.core.catalog import Servable
from graphkiln.serve.core.scheduler import Timing

log = logging.getLogger(__name__)

STAGES = ("receive", "parse", "queue", "join", "run", "split", "handoff", "reply")
BUCKETS_NS = [round(10_000 * 1.8**power) for power in range(33)]  # TensorFlow Serving's


class Trace:
    """The moments at which a request passed from one stage to the next."""

    __slots__ = ("answered", "api", "entrypoint", "parsed", "received", "servable", "started", "timing")

    def __init__(self, entrypoint: str, api: str = "") -> None:
        self.entrypoint, self.api = entrypoint, api
        self.started = self.received = perf_counter_ns()
        self.parsed = self.answered = 0
        self.servable: Servable | None = None
        self.timing: Timing | None = None


def record(counts: Counter[Any], trace: Trace, code: str) -> None:
    """Count a request that has ended with the gRPC status `code`."""
    ended = perf_counter_ns()
    total = ended - trace.started
    counts["status", code] += 1
    if code == "OK" and (timing := trace.timing):
        in_core = timing[:4]
        handoff = max(trace.answered - trace.parsed - sum(in_core), 0)
        spans = (
            trace.received - trace.started,
            trace.parsed - trace.received,
            *in_core,
            handoff,
            ended - trace.answered,
        )
        _count_success(counts, trace, timing, spans, total)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s took %.3f ms: %s", _subject(trace), total / 1e6, _explanation(timing, spans))
        return
    if trace.parsed:  # Triton counts a request that it refused on sight as neither success nor failure.
        counts["failures", code] += 1
        counts["failure ns"] += total
    log.debug("%s ended with %s after %.3f ms.", _subject(trace), code, total / 1e6)


def _count_success(counts: Counter[Any], trace: Trace, timing: Timing, spans: tuple[int, ...], total: int) -> None:
    counts["last inference"] = time.time_ns() // 1_000_000
    counts["rows"] += timing.rows
    for stage, span in zip(STAGES, spans, strict=True):
        counts["stage ns", stage] += span
        counts["stage", stage, bisect_left(BUCKETS_NS, span)] += 1
    counts["request ns", (trace.api, trace.entrypoint)] += total
    counts["request", (trace.api, trace.entrypoint), bisect_left(BUCKETS_NS, total)] += 1
    counts["runtime ns", trace.api] += timing.run
    counts["runtime", trace.api, bisect_left(BUCKETS_NS, timing.run)] += 1
    if size := timing.batch_rows:
        counts["batches", size] += 1
        counts["batch ns", size, "join"] += timing.join
        counts["batch ns", size, "run"] += timing.run
        counts["batch ns", size, "split"] += timing.split
        for step, span in timing.steps:
            counts["step ns", step] += span


def select(counts: Counter[Any], kind: str) -> dict[Any, int]:
    """The counts whose keys begin with `kind`, by the rest of the key."""
    chosen = {key[1:]: count for key, count in counts.items() if isinstance(key, tuple) and key[0] == kind}
    return {key[0] if len(key) == 1 else key: count for key, count in chosen.items()}


def _subject(trace: Trace) -> str:
    assert trace.servable
    return f"{trace.entrypoint} {trace.api} on {trace.servable.name!r} version {trace.servable.version}"


def _explanation(timing: Timing, spans: tuple[int, ...]) -> str:
    text = ", ".join(f"{stage} {span / 1e6:.3f}" for stage, span in zip(STAGES, spans, strict=True))
    steps = ", ".join(f"{step!r} {span / 1e6:.3f}" for step, span in timing.steps)
    return f"{text}; the run's steps: {steps}" if steps else text
