"""Offers a model ten times what it can answer, and times the refusals and the recovery.

    python -m benchmarks.serving_overload [--factor 10] [--seconds 10]

Requests go out by the clock, whether or not earlier ones are answered. Other options go to `graphkiln serve`.
"""

import argparse
import asyncio
import resource
import tempfile
from collections import defaultdict
from pathlib import Path
from time import perf_counter

import aiohttp
import numpy as np

from tests.serve import models
from tests.serve.launch import Server


async def ask(session, value):
    """The status, and the milliseconds that it took."""
    started = perf_counter()
    async with session.post("/v1/models/slow:predict", json={"inputs": [[value]]}) as reply:
        body = await reply.json()
    assert body == {"outputs": [[value]]} if reply.status == 200 else reply.status in (503, 504), body
    return reply.status, (perf_counter() - started) * 1000


async def calm_latency(session):
    replies = [await ask(session, value) for value in range(20)]
    assert {status for status, _ in replies} == {200}
    return np.median([ms for _, ms in replies])


async def capacity(session):
    started = perf_counter()
    replies = await asyncio.gather(*(ask(session, value) for value in range(64)))
    return len(replies) / (perf_counter() - started)


async def overload(address, factor, seconds):
    async with aiohttp.ClientSession(f"http://{address}", connector=aiohttp.TCPConnector(limit=0)) as session:
        before, rate = await calm_latency(session), await capacity(session)
        asking, started = [], perf_counter()
        for value in range(round(rate * factor * seconds)):
            await asyncio.sleep(started + value / (rate * factor) - perf_counter())
            asking.append(asyncio.create_task(ask(session, value)))
        stopped = perf_counter()
        print(f"The model answers {rate:.0f} requests/s. It was offered {len(asking) / (stopped - started):.0f}.")
        times = defaultdict(list)
        for status, ms in await asyncio.gather(*asking):
            times[status].append(ms)
        for status, each in sorted(times.items()):
            median, p99 = np.percentile(each, [50, 99])
            print(f"  {len(each):,} got {status}: median {median:,.1f} ms, p99 {p99:,.1f} ms")
        print(f"  the queue was empty {perf_counter() - stopped:.1f} s after the load ended")
        print(f"  a lone request took {before:.1f} ms before, and {await calm_latency(session):.1f} ms after")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--factor", type=float, default=10)
    parser.add_argument("--seconds", type=float, default=10)
    options, passed_on = parser.parse_known_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with tempfile.TemporaryDirectory() as folder:
        models.write_slow(Path(folder), "slow")
        with Server("--model-repository", folder, "--no-cache", *passed_on) as server:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # only now, lest the server inherit it
            asyncio.run(overload(server.http, options.factor, options.seconds))


if __name__ == "__main__":
    main()
