"""The scheduler, over an engine that waits until the test lets it go."""

import asyncio
import threading
from dataclasses import replace

import numpy as np
import pytest

from graphkiln.errors import DeviceError, InputError
from graphkiln.serve.core import scheduler
from graphkiln.serve.core.scheduler import Policy, QueueRule, Scheduler
from graphkiln.serve.errors import DeadlineError, UnavailableError

POLICY = Policy(threads=1, max_held_bytes=1 << 20, default_rule=QueueRule(100, 30), max_rows=4)


class Rig:
    """Its engine doubles `x`, refuses a negative, and notes the first column of each batch."""

    def __init__(self, policy):
        self.batches, self.device_errors = [], []
        self.entered, self.gate = threading.Event(), threading.Event()
        self.scheduler = Scheduler(self._run, policy, self.device_errors.append)
        self.scheduler.start(lambda: None)

    def _run(self, inputs, steps):
        self.entered.set()
        assert self.gate.wait(30)
        self.batches.append(inputs["x"][:, 0].tolist())
        if (inputs["x"] < 0).any():
            raise DeviceError("lost") if inputs["x"].min() == -99 else InputError("negative")
        return {"y": 2 * inputs["x"] * inputs.get("scale", 1)}

    async def send(self, *rows, width=1, scale=None, **options):
        inputs = {"x": np.repeat(np.float32(rows)[:, None], width, 1)} | ({"scale": np.array(scale)} if scale else {})
        task = asyncio.ensure_future(self.scheduler.run(inputs, **options))
        await asyncio.sleep(0)
        return task

    async def occupy(self):
        task = await self.send(0)
        await asyncio.to_thread(self.entered.wait)
        return task

    async def release(self, *tasks):
        self.gate.set()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        return [each if isinstance(each, BaseException) else each[0]["y"][:, 0].tolist() for each in outcomes]


def with_rig(**changes):
    def decorate(test):
        async def run():
            rig = Rig(replace(POLICY, **changes))
            try:
                await test(rig)
            finally:
                rig.gate.set()
                await rig.scheduler.close()

        return lambda: asyncio.run(run())

    return decorate


@with_rig()
async def test_a_lone_request_runs_at_once_and_those_behind_it_together(rig):
    tasks = [await rig.occupy(), await rig.send(1), await rig.send(2, 3), await rig.send(4, 5), await rig.send(6)]
    assert await rig.release(*tasks) == [[0], [2], [4, 6], [8, 10], [12]]
    assert rig.batches == [[0], [1, 2, 3, 6], [4, 5]]
    assert [task.result()[1].batch_rows for task in tasks] == [1, 4, 0, 2, 0]


@with_rig()
async def test_only_equal_shapes_and_scalars_are_joined(rig):
    tasks = [await rig.occupy()]
    for value, (width, scale) in enumerate([(3, 1.0), (18, 1.0), (3, 10.0), (3, 1.0)], start=1):
        tasks.append(await rig.send(value, width=width, scale=scale))
    assert await rig.release(*tasks) == [[0], [2], [4], [60], [8]]
    assert rig.batches == [[0], [1, 4], [2], [3]]


@with_rig(max_rows=0)
async def test_nothing_is_joined_where_rows_may_mix(rig):
    await rig.release(await rig.occupy(), await rig.send(1), await rig.send(2))
    assert rig.batches == [[0], [1], [2]]


@with_rig(split_larger=True)
async def test_a_large_request_runs_in_pieces(rig):
    assert await rig.release(await rig.send(1, 2, 3, 4, 5, 6)) == [[2, 4, 6, 8, 10, 12]]
    assert rig.batches == [[1, 2, 3, 4], [5, 6]]


@with_rig()
async def test_a_bad_request_fails_alone(rig):
    tasks = [await rig.occupy(), *[await rig.send(value) for value in (1, -1, -99, 3)]]
    _, before, bad, lost, after = await rig.release(*tasks)
    assert (before, type(bad), after) == ([2], InputError, [6])
    assert rig.device_errors == [lost]


@with_rig()
async def test_a_cancelled_request_does_not_run(rig):
    first, gone, kept = await rig.occupy(), await rig.send(1), await rig.send(2)
    gone.cancel()
    await asyncio.sleep(0)
    assert rig.scheduler.waiting == 1
    await rig.release(first, kept)
    assert rig.batches == [[0], [2]]


@with_rig(default_rule=QueueRule(2, 30), max_held_bytes=100)
async def test_a_full_queue_refuses_at_once_and_recovers(rig):
    tasks = [await rig.occupy(), await rig.send(1)]
    with pytest.raises(UnavailableError, match="bytes are waiting"):
        await (await rig.send(2, width=30))
    tasks.append(await rig.send(3))
    with pytest.raises(UnavailableError, match="2 requests are waiting"):
        await (await rig.send(4))
    assert await rig.release(*tasks) == [[0], [2], [6]]
    assert await rig.release(await rig.send(5)) == [[10]]


@with_rig(default_rule=QueueRule(100, 30, allow_timeout_override=True))
async def test_a_request_times_out_while_the_engine_is_busy(rig):
    first = await rig.occupy()
    with pytest.raises(DeadlineError):
        await (await rig.send(1, timeout_secs=0.01))
    await rig.release(first)
    assert rig.batches == [[0]]


@with_rig(default_rule=QueueRule(100, 30, allow_timeout_override=True))
async def test_a_request_that_could_only_time_out_is_refused_at_once(rig):
    first = await rig.occupy()
    await asyncio.sleep(0.05)
    await rig.release(first)
    rig.gate.clear()
    rig.entered.clear()
    tasks = [await rig.occupy(), await rig.send(1)]
    with pytest.raises(UnavailableError, match="overloaded"):
        await (await rig.send(2, timeout_secs=0.04))
    assert await rig.release(*tasks) == [[0], [2]]


@with_rig(max_rows=0, priority_levels=3, default_priority=2)
async def test_priorities(rig):
    tasks = [await rig.occupy(), await rig.send(3, priority=3), await rig.send(2), await rig.send(1, priority=1)]
    await rig.release(*tasks)
    assert rig.batches == [[0], [1], [2], [3]]


@pytest.mark.parametrize("time_follows_shapes", [True, False])
def test_only_shapes_that_have_run_quickly_skip_the_queue(monkeypatch, time_follows_shapes):
    monkeypatch.setattr(scheduler, "_QUICK_NS", 10**12)

    def in_place(inputs, steps):
        return {"y": np.full(len(inputs["x"]), threading.current_thread() is threading.main_thread())}

    async def run():
        tested = Scheduler(in_place, replace(POLICY, time_follows_shapes=time_follows_shapes), print)
        tested.start(lambda: None)
        results = [await tested.run({"x": np.zeros(shape)}) for shape in [(2, 3), (2, 3), (1, 3), (3, 3), (1, 4)]]
        await tested.close()
        return [outputs["y"][0] for outputs, _ in results]

    assert asyncio.run(run()) == [False, time_follows_shapes, time_follows_shapes, False, False]


def test_quick_requests_that_come_together_are_joined_and_fail_alone(monkeypatch):
    monkeypatch.setattr(scheduler, "_QUICK_NS", 10**12)

    @with_rig(time_follows_shapes=True)
    async def check(rig):
        def run(value, width=1):
            return rig.scheduler.run({"x": np.full((1, width), value, np.float32)})

        await rig.release(run(0), run(0, width=2))
        rig.batches.clear()
        answers = await rig.release(run(1), run(2), run(3, width=2), *map(run, (4, 5, 6, 7, -1)))
        assert answers[:-1] == [[2], [4], [6], [8], [10], [12], [14]] and isinstance(answers[-1], InputError)
        assert rig.batches == [[1], [2, 4, 5, 6], [3], [7, -1], [7], [-1]]

    check()
