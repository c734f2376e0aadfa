"""Times each request's stages, and keeps the counts from which statistics and metrics are drawn."""

import logging
import time
from collections import Counter, defaultdict
from time import perf_counter_ns
from typing import Any

import numpy as np

from graphkiln.serve.core.catalog import Servable
from graphkiln.serve.core.scheduler import Timing

log = logging.getLogger(__name__)

STAGES = ("receive", "parse", "queue", "join", "run", "split", "handoff", "reply")
BUCKETS_NS = [round(10_000 * 1.8**power) for power in range(33)]  # TensorFlow Serving's

_BOUNDS = np.array(BUCKETS_NS)
_NOTE_LENGTH = 11  # five moments, the core's four spans, and its two counts of rows
_MAX_NOTED = 256


class Trace:
    """The moments at which a request passed from one stage to the next."""

    __slots__ = ("answered", "api", "entrypoint", "parsed", "received", "servable", "started", "timing")

    def __init__(self, entrypoint: str, api: str = "") -> None:
        self.entrypoint, self.api = entrypoint, api
        self.started = self.received = perf_counter_ns()
        self.parsed = self.answered = 0
        self.servable: Servable | None = None
        self.timing: Timing | None = None


class Tally:
    """The counts of one servable. Sorting a request into ten histograms costs as much as a small model's run, so
    answered requests are noted, and sorted many at a time."""

    def __init__(self) -> None:
        self._counts: Counter[Any] = Counter()
        self._noted: defaultdict[tuple[str, str], list[int]] = defaultdict(list)

    def read(self) -> Counter[Any]:
        for route in list(self._noted):
            self._sort(route)
        return self._counts

    def record(self, trace: Trace, code: str) -> None:
        """Count a request that has ended with the gRPC status `code`."""
        ended, counts = perf_counter_ns(), self._counts
        if code != "OK" or not (timing := trace.timing):
            counts["status", code] += 1
            if trace.parsed:  # Triton counts a request that it refused on sight as neither success nor failure.
                counts["failures", code] += 1
                counts["failure ns"] += ended - trace.started
            log.debug("%s ended with %s after %.3f ms.", _subject(trace), code, (ended - trace.started) / 1e6)
            return
        note = (trace.started, trace.received, trace.parsed, trace.answered, ended, *timing[:6])
        notes = self._noted[route := (trace.api, trace.entrypoint)]
        notes += note
        if timing.batch_rows:
            for step, span in timing.steps:
                counts["step ns", step] += span
        if len(notes) >= _MAX_NOTED * _NOTE_LENGTH:
            self._sort(route)
        if log.isEnabledFor(logging.DEBUG):
            explanation = _explanation(timing, _spans(*note[:9]))
            log.debug("%s took %.3f ms: %s", _subject(trace), (ended - trace.started) / 1e6, explanation)

    def _sort(self, route: tuple[str, str]) -> None:
        counts = self._counts
        *moments, rows, batch_rows = np.array(self._noted.pop(route), np.int64).reshape(-1, _NOTE_LENGTH).T
        spans = dict(zip(STAGES, _spans(*moments), strict=True))
        started, ended = moments[0], moments[4]
        counts["status", "OK"] += len(rows)
        counts["rows"] += int(rows.sum())
        last = (time.time_ns() - perf_counter_ns() + int(ended[-1])) // 1_000_000
        counts["last inference"] = max(counts["last inference"], last)
        for stage, stage_spans in spans.items():
            self._add("stage", stage, stage_spans)
        self._add("request", route, ended - started)
        self._add("runtime", route[0], spans["run"])
        for size in set(batch_rows.tolist()) - {0}:
            counts["batches", size] += int((batch_rows == size).sum())
            for stage in ("join", "run", "split"):
                counts["batch ns", size, stage] += int(spans[stage][batch_rows == size].sum())

    def _add(self, kind: str, key: Any, spans: np.ndarray) -> None:
        self._counts[f"{kind} ns", key] += int(spans.sum())
        for bucket, count in enumerate(np.bincount(_BOUNDS.searchsorted(spans)).tolist()):
            if count:
                self._counts[kind, key, bucket] += count


def _spans(started: Any, received: Any, parsed: Any, answered: Any, ended: Any, *in_core: Any) -> tuple[Any, ...]:
    """The length of each stage, for one request or for arrays of them."""
    handoff = np.maximum(answered - parsed - sum(in_core), 0)
    return received - started, parsed - received, *in_core, handoff, ended - answered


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
