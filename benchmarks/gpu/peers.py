"""Each peer compiles in a process of its own, and then waits to be timed."""

import importlib
import multiprocessing
import os
import statistics
import time
from contextlib import suppress

PEERS = {"torch.compile": "benchmarks.gpu.as_torch", "XLA": "benchmarks.gpu.as_jax"}


def median_ms(queue, wait):
    """Runs are queued in a row, so that the host's part is hidden."""

    def timed(count):
        wait()
        start = time.perf_counter()
        for _ in range(count):
            queue()
        wait()
        return (time.perf_counter() - start) * 1000 / count

    count = min(max(round(20 / timed(3)), 3), 50)
    return statistics.median(timed(count) for _ in range(11))


class Peer:
    def __init__(self, name, case):
        """Returns once it has compiled and run."""
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        context.Process(target=_serve, args=(PEERS[name], case, far_end), daemon=True).start()
        far_end.close()
        self.answers = self._pipe.recv()

    def time(self):
        self._pipe.send("now")
        return self._pipe.recv()


def _serve(module, case, pipe):
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    queue, wait, answers = importlib.import_module(module).compiled(case)
    queue()
    wait()
    pipe.send(answers())
    with suppress(EOFError):  # the benchmark is over
        while pipe.recv():
            pipe.send(median_ms(queue, wait))
