"""Device time beside `torch.compile` and XLA in FP16, on one GPU in one run.

    python -m benchmarks.gpu [CASE...] [--precisions fp16 int8] [--kernels]

A CASE is a row of the table, such as resnet50:8, or a network's name. Every side's answers are checked before it is
timed: against PyTorch in FP32, or in 8 bits against the Q/DQ graph on the CPU. The peers and the 8-bit plans are made
first, all at once. Then the sides are timed one by one.
"""

import argparse
import functools
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

import graphkiln
from benchmarks.gpu.networks import CASES, UNTUNED
from benchmarks.gpu.ours import EIGHT_BIT, TOLERANCES, error_of, time_ours, write_model
from benchmarks.gpu.peers import PEERS, Peer


def time_peer(started, reference):
    error_of(started.result().answers, reference, "fp16")
    return started.result().time()


def attempt(side, case, function, *arguments):
    """A side that fails or is wrong has no time, and the others go on."""
    try:
        return function(*arguments)
    except Exception as error:
        print(f"{side} failed on {case.name}: {error!r}")
        return None


def run(cases, options, folder):
    import torch

    from benchmarks.gpu.as_torch import reference

    rows = [(c, p) for p in options.precisions for c in cases if p not in EIGHT_BIT or c.network not in UNTUNED]
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(os.cpu_count()) as threads, ProcessPoolExecutor(4, spawn) as processes:
        peers = {(case, name): threads.submit(Peer, name, case) for name in options.peers for case in cases}
        firsts = {}  # batch sizes share a model
        for case, precision in rows:
            if (key := (case.network, case.shape[1:], precision)) not in firsts:
                firsts[key] = processes.submit(write_model, case, precision, folder)
        next(iter(firsts.values())).result()  # a fault here would be in every row, so it ends the run at once
        references = {case: reference(case, case.sample()) for case in cases}
        torch.cuda.empty_cache()

        @functools.cache
        def opened(*key):
            path, keywords, answers = firsts[key].result()
            return graphkiln.load(path, device=options.device, **keywords), answers

        engines = [attempt("graphkiln", c, opened, c.network, c.shape[1:], precision) for c, precision in rows]

    print(f"{torch.cuda.get_device_name()}, median ms of device time\n")
    remarks = ["Error"] + ["Kernels, µs/floor"] * options.kernels
    print("|", " | ".join(["Case", "Precision", "graphkiln", *options.peers, "Speed-up", *remarks]), "|")
    for (case, precision), (engine, answers) in zip(rows, (each or (None, None) for each in engines), strict=True):
        arguments = engine, case, answers or references[case], precision, options.kernels
        ours, *remarks = attempt("graphkiln", case, time_ours, *arguments) or [np.nan]
        theirs = [attempt(name, case, time_peer, peers[case, name], references[case]) for name in options.peers]
        times = [f"{each or np.nan:.3f}" for each in (ours, *theirs)]
        ratio = min(filter(None, theirs), default=np.nan) / ours
        print("|", " | ".join([case.name, precision, *times, f"{ratio:.2f}x", *remarks]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--precisions", nargs="+", default=["fp16", "int8"], choices=TOLERANCES, help="graphkiln's")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cuda-library"])
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument(
        "--kernels", action="store_true", help="also show the kernels of each kind against their floors"
    )
    options = parser.parse_args()
    cases = [case for case in CASES if not options.cases or {case.name, case.network.__name__} & set(options.cases)]
    with tempfile.TemporaryDirectory() as folder:
        run(cases, options, Path(folder))


if __name__ == "__main__":
    main()
