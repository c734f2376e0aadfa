"""Run a loop's rounds side by side, where each decodes a picture and needs nothing from the others."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from onnx_ir import Graph, Node, Value

from graphkiln.ir import groups
from graphkiln.ir.bodies import bodies, carried_count
from graphkiln.ir.effects import only_checks
from graphkiln.ir.replay import cut, needed_for
from graphkiln.ir.values import HOST

Given = TypeVar("Given")
Result = TypeVar("Result")

_DECODE = "DecodeImage"  # it lets go of Python's lock, as few host ops do
# Those that neither change a list, nor draw on a generator, nor keep anything else.
_SAFE_HOST_OPS = {_DECODE, "Assert", "DecodeBase64", "JpegShape", "ListGet", "Substring", "ToBool"}

_THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_IN_POOL = threading.local()
_POOL = ThreadPoolExecutor(_THREADS, "graphkiln-round", initializer=lambda: setattr(_IN_POOL, "is_set", True))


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


def side_by_side(function: Callable[[Given], Result], rounds: Iterator[Given]) -> Iterator[Result]:
    """As `map`. Only a few rounds are started ahead, so a failure ends the loop soon."""
    if _THREADS == 1 or getattr(_IN_POOL, "is_set", False):  # a thread of the pool must not wait for another
        yield from map(function, rounds)
        return
    pending: deque[Future[Result]] = deque()
    try:
        last = next(rounds)
        for following in rounds:
            pending.append(_POOL.submit(function, last))
            last = following
            if len(pending) > 2 * _THREADS:
                yield pending.popleft().result()
        if not pending:  # one round is not worth the trip
            yield function(last)
            return
        pending.append(_POOL.submit(function, last))
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
