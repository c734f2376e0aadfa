"""Run a loop's rounds side by side, where each decodes a picture and needs nothing from the others."""

import functools
import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Generic, TypeVar

from onnx_ir import Graph, Node, Value

from graphkiln.ir import groups
from graphkiln.ir.bodies import bodies, carried_count
from graphkiln.ir.effects import only_checks
from graphkiln.ir.replay import cut, needed_for
from graphkiln.ir.values import HOST
from graphkiln.runtime.cores import usable_cores

Given = TypeVar("Given")
Result = TypeVar("Result")

_DECODE = "DecodeImage"  # it lets go of Python's lock, as few host ops do
# Those that neither change a list, nor draw on a generator, nor keep anything else.
_SAFE_HOST_OPS = {_DECODE, "Assert", "DecodeBase64", "JpegShape", "ListGet", "Substring", "ToBool"}

_LIGHTEST_SHARED = 2e-4  # seconds; shorter rounds would mostly wait for Python's lock


def split(loop: Node) -> dict[str, Graph] | None:
    """The body as two graphs of the same inputs: one that leads to the next round, and one that gives the rows."""
    body, count = bodies(loop)["body"], 1 + carried_count(loop)
    nodes = list(body.all_nodes())
    if not any(node.op_type == _DECODE for node in nodes) or not all(map(_is_safe, nodes)):
        return None
    onward, rows = body.outputs[:count], body.outputs[count:]
    advance = needed_for(body, map(Value.producer, onward))
    if any(node.domain for node in advance):
        return None
    work = needed_for(body, [*map(Value.producer, rows), *filter(only_checks, body)])
    return {"advance": cut(advance, body.inputs, onward), "work": cut(work, body.inputs, rows)}


def _is_safe(node: Node) -> bool:
    return node.op_type in _SAFE_HOST_OPS if node.domain == HOST else node.op_type not in groups.RANDOM


class SideBySide(Generic[Given, Result]):
    """As `map`. The caller's thread and the pool's each take the next round, until there is none or one has failed."""

    def __init__(self, function: Callable[[Given], Result]) -> None:
        self._function = function
        self._is_heavy = True  # as the last round was

    def __call__(self, rounds: Iterator[Given]) -> list[Result]:
        first = list(itertools.islice(rounds, 2))
        if len(first) < 2:
            return list(map(self._function, first))
        queue = _Queue(itertools.chain(first, rounds), self._timed)
        while queue.is_open and not self._is_heavy:
            queue.run_next()
        return queue.finish(usable_cores() if queue.is_open else 1)

    def _timed(self, given: Given) -> Result:
        start = time.thread_time()
        result = self._function(given)
        self._is_heavy = time.thread_time() - start > _LIGHTEST_SHARED
        return result


def run_jobs(jobs: Sequence[Callable[[], object]], most_threads: int) -> None:
    """As `SideBySide`, for a caller that knows how many threads its work is worth."""
    if (threads := min(most_threads, len(jobs), usable_cores())) > 1:
        _Queue(iter(jobs), operator.call).finish(threads)
        return
    for job in jobs:
        job()


class _Queue(Generic[Given, Result]):
    def __init__(self, rounds: Iterator[Given], function: Callable[[Given], Result]) -> None:
        self._rounds, self._function, self._lock = rounds, function, threading.Lock()
        self._results: list[Any] = []
        self._errors: dict[int, Exception] = {}
        self.is_open = True

    def finish(self, threads: int) -> list[Result]:
        """Or raise the first round's error. That is let go of, since a cycle would keep the rounds' memory in use."""
        helpers = [_pool().submit(self.run_all) for _ in range(threads - 1)]
        try:
            self.run_all()
        finally:
            self.is_open = False
            wait([helper for helper in helpers if not helper.cancel()])  # one that has not begun is not waited for
        try:
            if self._errors:
                raise self._errors[min(self._errors)]
        finally:
            self._errors.clear()
        return self._results

    def run_all(self) -> None:
        while self.is_open:
            self.run_next()

    def run_next(self) -> None:
        try:
            with self._lock:
                index = len(self._results)
                if (given := next(self._rounds, None)) is None:
                    self.is_open = False
                    return
                self._results.append(None)
            self._results[index] = self._function(given)
        except Exception as error:
            self._errors[index], self.is_open = error, False


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(usable_cores(), "graphkiln-round")
