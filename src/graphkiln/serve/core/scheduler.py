"""The queue in front of an engine, and the threads that run it.

A thread that falls idle takes the oldest request, and with it those that are already waiting and can be joined to it.
It never waits for more, so a lone request is not delayed and batches grow with the load. A request that is known to
take less time than waking a thread does is run on the spot, and those that follow it in the same turn of the event loop
are joined and run at the turn's end.
"""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from time import perf_counter_ns
from typing import Any, NamedTuple

from graphkiln.errors import DeviceError, GraphkilnError
from graphkiln.serve.core.batching import Arrays, byte_size, check_rows, classify, join, run_in_pieces, split
from graphkiln.serve.errors import DeadlineError, UnavailableError

_SEARCH_DEPTH = 512  # How far down the queue a thread looks for requests to join.
_QUICK_NS = 150_000  # About what it costs to hand a request to a thread and back.
_MAX_QUICK_SHAPES = 256

StepTimes = Sequence[tuple[str, int]]
Runner = Callable[[Arrays, list[tuple[str, int]]], Arrays]
"""Runs an engine, and appends the name and the nanoseconds of each of its steps to the list."""


class Timing(NamedTuple):
    """Where a request's time in the core went, in nanoseconds."""

    queue: int
    join: int
    run: int
    split: int
    rows: int
    batch_rows: int
    """The size of the batch for one request in it, and 0 for the others, so that each run is counted once."""
    steps: StepTimes = ()


Result = tuple[Arrays, Timing]


@dataclass(frozen=True)
class QueueRule:
    max_size: int
    timeout_secs: float
    allow_timeout_override: bool = False


@dataclass(frozen=True)
class Policy:
    threads: int
    max_held_bytes: int
    default_rule: QueueRule
    max_rows: int = 0
    """The most rows in a joined batch. It is 0 unless the engine is known to keep rows apart."""
    split_larger: bool = False
    """Whether to run a larger request in pieces, for which the engine is already compiled."""
    time_follows_shapes: bool = False
    """Whether a run that was quick shows that all runs on such shapes are."""
    priority_levels: int = 0
    default_priority: int = 0
    rules: Mapping[int, QueueRule] = field(default_factory=dict)


class _Job:
    __slots__ = ("future", "inputs", "key", "line", "queued_at", "rows", "size")

    # These are set if it has to wait.
    future: asyncio.Future[Result]
    line: dict["_Job", None]
    size: int

    def __init__(self, inputs: Arrays) -> None:
        self.inputs = inputs
        self.rows, self.key = classify(inputs)
        self.queued_at = perf_counter_ns()


class Scheduler:
    """Except for `start`, its methods belong to the event loop's thread."""

    def __init__(self, runner: Runner, policy: Policy, on_device_error: Callable[[DeviceError], object]) -> None:
        self._runner, self._policy, self._on_device_error = runner, policy, on_device_error
        self._lock = threading.Lock()
        self._lines: dict[int, dict[_Job, None]] = {}  # By priority. A dict keeps order, and deletes in constant time.
        self._waiting = 0
        self._held_bytes = 0
        self._recent_ns_per_job: deque[float] = deque(maxlen=8)
        self._quick_rows: dict[Hashable, int] = {}  # By key, the most rows that have run quickly.
        self._quick_jobs: list[_Job] | None = None  # Those that wait for the end of this turn of the loop.
        self._crowded = False  # Whether several did last time. Then even a turn's first is likely to find company.
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    @property
    def waiting(self) -> int:
        return self._waiting

    def start(self, first_run: Callable[[], Any]) -> None:
        """Start the threads, and wait until each has called `first_run`, which must not raise."""
        for _ in range(self._policy.threads):
            started = threading.Event()
            thread = threading.Thread(target=self._work, args=(first_run, started), name="instance", daemon=True)
            self._threads.append(thread)
            thread.start()
            started.wait()

    async def close(self) -> None:
        """Answer what is waiting, then end the threads."""
        for _ in self._threads:
            self._bell.put(False)
        for thread in self._threads:
            await asyncio.to_thread(thread.join)

    async def run(self, inputs: Arrays, priority: int = 0, timeout_secs: float = 0) -> Result:
        job, loop = _Job(inputs), asyncio.get_running_loop()
        if job.rows <= self._quick_rows.get(job.key, 0) and not self._waiting:
            if self._quick_jobs is None:
                self._quick_jobs = []
                loop.call_soon(self._answer_quick_jobs)
                if not self._crowded:
                    if isinstance(outcome := self._answer([job])[0], Exception):
                        raise outcome
                    return outcome
            job.future = loop.create_future()
            self._quick_jobs.append(job)
            return await job.future
        policy, job.future = self._policy, loop.create_future()
        job.size = byte_size(inputs)
        level = priority if 1 <= priority <= policy.priority_levels else policy.default_priority
        rule = policy.rules.get(level, policy.default_rule)
        if not (rule.allow_timeout_override and 0 < timeout_secs < rule.timeout_secs):
            timeout_secs = rule.timeout_secs
        with self._lock:
            if level not in self._lines:
                self._lines = dict(sorted({level: {}, **self._lines}.items()))
            job.line = self._lines[level]
            if job.line:
                self._check_room(job, rule, timeout_secs)
            job.line[job] = None
            self._waiting += 1
            self._held_bytes += job.size
        self._bell.put(True)
        timer = loop.call_later(timeout_secs, self._expire, job, timeout_secs)
        try:
            return await job.future
        except asyncio.CancelledError:
            self._withdraw(job)
            raise
        finally:
            timer.cancel()
            del job  # An error's traceback holds this frame, and the job's future holds the error.

    def _answer_quick_jobs(self) -> None:
        jobs, self._quick_jobs = self._quick_jobs or [], None
        self._crowded = len(jobs) > 1
        while jobs:
            batch = _batch_of(iter(jobs), self._policy.max_rows)
            _deliver(batch, self._answer(batch))
            jobs = [job for job in jobs if not job.future.done()]

    def _check_room(self, job: _Job, rule: QueueRule, timeout_secs: float) -> None:
        if len(job.line) >= rule.max_size:
            raise UnavailableError(f"Exceeds maximum queue size: {len(job.line)} requests are waiting for the model.")
        if self._held_bytes + job.size > self._policy.max_held_bytes:
            raise UnavailableError(f"Exceeds maximum queue size: {self._held_bytes:,} bytes are waiting for the model.")
        # By the best recent pace, so that one slow run does not turn requests away.
        wait_secs = len(job.line) * min(self._recent_ns_per_job, default=0) / self._policy.threads / 1e9
        if wait_secs > timeout_secs:
            raise UnavailableError(f"The model is overloaded: a request would wait for more than {timeout_secs:g} s.")

    def _expire(self, job: _Job, timeout_secs: float) -> None:
        if self._withdraw(job) and not job.future.done():
            job.future.set_exception(DeadlineError(f"Request timeout expired after {timeout_secs:g} s in the queue."))

    def _withdraw(self, job: _Job) -> bool:
        with self._lock:
            if waiting := job in job.line:
                self._remove(job)
        return waiting

    def _remove(self, job: _Job) -> None:
        del job.line[job]
        self._waiting -= 1
        self._held_bytes -= job.size

    def _work(self, first_run: Callable[[], Any], started: threading.Event) -> None:
        first_run()
        started.set()
        # The bell rings once for each job, so a thread may find that another has taken its job into a batch.
        while self._bell.get():
            if self._waiting:
                self._answer_next()

    def _answer_next(self) -> None:
        if not (jobs := self._take()):
            return
        started = perf_counter_ns()
        outcomes = self._answer(jobs)
        if not isinstance(outcomes[0], Exception):
            self._note_pace(jobs, perf_counter_ns() - started)
        jobs[0].future.get_loop().call_soon_threadsafe(_deliver, jobs, outcomes)

    def _note_pace(self, jobs: Sequence[_Job], ns: int) -> None:
        quick, key = self._quick_rows, jobs[0].key
        with self._lock:
            self._recent_ns_per_job.append(ns / len(jobs))
            if self._policy.time_follows_shapes and ns < _QUICK_NS and key and len(quick) < _MAX_QUICK_SHAPES:
                quick[key] = max(quick.get(key, 0), sum(job.rows for job in jobs))

    def _take(self) -> list[_Job]:
        with self._lock:
            jobs = _batch_of(islice(chain.from_iterable(self._lines.values()), _SEARCH_DEPTH), self._policy.max_rows)
            for job in jobs:
                self._remove(job)
        return jobs

    def _answer(self, jobs: Sequence[_Job]) -> Sequence[Result | Exception]:
        try:
            return self._run_together(jobs)
        except Exception as error:
            if len(jobs) == 1:
                if isinstance(error, DeviceError):
                    self._on_device_error(error)
                return [error]
        # Alone, each gets the answer or the error that is its own.
        return [outcome for job in jobs for outcome in self._answer([job])]

    def _run_together(self, jobs: Sequence[_Job]) -> list[Result]:
        policy, first, others = self._policy, jobs[0], jobs[1:]
        steps: list[tuple[str, int]] = []
        taken = perf_counter_ns()
        inputs, rows = first.inputs, first.rows
        if others:
            inputs, rows = join([job.inputs for job in jobs]), sum(job.rows for job in jobs)
        joined = perf_counter_ns()
        if policy.split_larger and rows > policy.max_rows > 0:
            outputs = run_in_pieces(lambda piece: self._runner(piece, steps), inputs, rows, policy.max_rows)
        else:
            outputs = self._runner(inputs, steps)
        ran = perf_counter_ns()
        answers = split(check_rows(outputs, rows), [job.rows for job in jobs]) if others else [outputs]
        shared = (joined - taken, ran - joined, perf_counter_ns() - ran)
        return [
            (answer, Timing(taken - job.queued_at, *shared, job.rows, rows if job is first else 0, steps))
            for job, answer in zip(jobs, answers, strict=True)
        ]


def _batch_of(candidates: Iterator[_Job], max_rows: int) -> list[_Job]:
    """The first, and those that can be joined to it."""
    if (first := next(candidates, None)) is None:
        return []
    jobs, room = [first], 0 if first.key is None else max_rows - first.rows
    while room > 0 and (job := next(candidates, None)):
        if job.key == first.key and job.rows <= room:
            jobs.append(job)
            room -= job.rows
    return jobs


def _deliver(jobs: Sequence[_Job], outcomes: Sequence[Result | Exception]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if job.future.done():  # Its client has gone.
            continue
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome.with_traceback(None) if isinstance(outcome, GraphkilnError) else outcome)
        else:
            job.future.set_result(outcome)
