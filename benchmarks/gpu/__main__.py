"""Device time beside `torch.compile` and XLA, all in FP16, on one GPU in one run.

    python -m benchmarks.gpu [CASE...] [--precision fp16] [--kernels]

A CASE is a name from the table, such as resnet50:8, or the start of one. Every side's answers are first checked against
PyTorch in FP32. The peers compile at the same time, each in a process of its own. Then all sides are timed one by one.
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.gpu.networks import CASES

PEERS = {"torch.compile": "benchmarks.gpu.as_torch", "XLA": "benchmarks.gpu.as_jax"}
TOLERANCES = {"fp32": 1e-4, "bf16": 0.08, "int8": 0.25, "fp8": 0.4}  # of the error's norm, to that of the answers
HALF_TOLERANCE = 0.02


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


def check(side, case, answers, reference, precision="fp16"):
    error = max(np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in zip(answers, reference, strict=True))
    assert error < TOLERANCES.get(precision, HALF_TOLERANCE), f"{side} is off by {error:.3g} on {case.name}"
    return error


def serve_peer(module, case, pipe):
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    queue, wait, answers = importlib.import_module(module).compiled(case)
    queue()
    wait()
    pipe.send(answers())
    while pipe.recv():
        pipe.send(median_ms(queue, wait))


def start_peer(module, case):
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    context.Process(target=serve_peer, args=(module, case, far_end), daemon=True).start()
    far_end.close()
    return pipe, pipe.recv()


def time_ours(case, reference, precision, folder, show_kernels):
    import torch

    import graphkiln
    from benchmarks.gpu.as_graphdef import write_graphdef
    from graphkiln.engine.bench import measure

    name, outputs = write_graphdef(case, path := folder / "model.pb")
    inputs, start = {name: case.sample()}, time.perf_counter()
    if precision in ("int8", "fp8"):
        samples = [{name: case.sample(seed)[:1]} for seed in range(4)]
        engine = graphkiln.build(path, outputs=outputs, device="cuda", precision=precision, samples=samples, force=True)
    else:
        engine = graphkiln.load(path, outputs=outputs, device="cuda", precision=precision)
    engine.prepare_for(inputs)
    built = time.perf_counter() - start
    error = check("graphkiln", case, engine.run(inputs).values(), reference, precision)
    [runner] = engine.executor.runners
    device_ms = median_ms(runner.program_for(list(inputs.values()))[0].replay, torch.cuda.synchronize)
    if show_kernels:
        print(measure(engine, inputs, 0.2))
    return device_ms, error, built


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[""])
    parser.add_argument("--precision", default="fp16", help="graphkiln's; the peers stay in FP16")
    parser.add_argument("--kernels", action="store_true", help="also show the slowest kernels against their floors")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    options = parser.parse_args()
    cases = [case for case in CASES if any(case.name == n or (":" not in n and case.name.startswith(n)) for n in options.cases)]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        started = {(c, peer): pool.submit(start_peer, PEERS[peer], c) for peer in options.peers for c in cases}
        import torch

        from benchmarks.gpu.as_torch import reference

        references = {case: reference(case, case.sample()) for case in cases}
    torch.cuda.empty_cache()

    print(f"{torch.cuda.get_device_name()}, median ms of device time\n")
    print("|", " | ".join(["Case", f"graphkiln {options.precision}", *options.peers, "Speed-up", "Error", "Built in"]), "|")
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            ours, error, built = time_ours(case, references[case], options.precision, Path(folder), options.kernels)
        theirs = []
        for peer in options.peers:
            pipe, answers = started[case, peer].result()
            check(peer, case, answers, references[case])
            pipe.send(True)
            theirs.append(pipe.recv())
            pipe.send(False)
        times, ratio = (f"{each:.3f}" for each in (ours, *theirs)), min(theirs, default=np.nan) / ours
        print("|", " | ".join([case.name, *times, f"{ratio:.2f}x", f"{error:.1e}", f"{built:.0f} s"]), "|", flush=True)


if __name__ == "__main__":
    main()
