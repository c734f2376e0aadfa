"""How long a model takes to load for the CPU, and how much memory. Each load is in a fresh process, after its imports.

    python -m benchmarks.loading beside MODEL... --openvino PYTHON    against OpenVINO's convert and compile
    python -m benchmarks.loading growth                               at N nodes and at ten times as many
    python -m benchmarks.loading memory                               with 2.5 GB of weights

PYTHON is an interpreter that has the `openvino` package, and not `openvino-telemetry`. The last two need TensorFlow.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import loading_models

OURS = "import graphkiln.engine", "graphkiln.load(path, device='cpu')"
OPENVINO = "import openvino as ov; core = ov.Core()", "core.compile_model(ov.convert_model(path), 'CPU')"

# The peak is read from /proc, since the one in `getrusage` is inherited from the parent.
SCRIPT = """
import json, re, sys, time
{}
path, wall, cpu = sys.argv[1], time.perf_counter(), time.process_time()
loaded = {}
wall, cpu, status = time.perf_counter() - wall, time.process_time() - cpu, open("/proc/self/status").read()
print(json.dumps([wall, cpu, int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) * 1024]))
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self):
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} s of CPU)"


def measure(path, python=sys.executable, steps=OURS):
    done = subprocess.run([python, "-c", SCRIPT.format(*steps), path], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().splitlines()[-1])
    return Cost(*json.loads(done.stdout.splitlines()[-1]))


def best_of(rounds, *runs):
    """The runs take turns, so that a busy spell falls on all of them."""
    return [min(costs) for costs in zip(*([measure(*run) for run in runs] for _ in range(rounds)), strict=True)]


def ratio(first, second):
    return f"{first.seconds / second.seconds:.2f} ({first.cpu_seconds / second.cpu_seconds:.2f} by CPU time)"


def beside(options, _):
    for model in options.models:
        try:
            ours, theirs = best_of(options.rounds, [model], [model, options.openvino, OPENVINO])
        except RuntimeError:
            print(f"{model}: graphkiln {measure(model)}, and OpenVINO fails", flush=True)
        else:
            print(f"{model}: graphkiln {ours}, OpenVINO {theirs}, ratio {ratio(ours, theirs)}", flush=True)


def growth(options, folder):
    for name, write in loading_models.FAMILIES.items():
        paths = [folder / f"{name} {scale}" for scale in (1, 10)]
        nodes = [write(path, options.blocks * scale) for path, scale in zip(paths, (1, 10), strict=True)]
        small, large = best_of(options.rounds, *([path] for path in paths))
        print(
            f"{name}: {nodes[0]:,} nodes in {small}, {nodes[1]:,} in {large}, ratio {ratio(large, small)}", flush=True
        )


def memory(options, folder):
    import graphkiln

    model, engine = folder / "model", folder / "model.engine"
    saving = OURS[0], f"{OURS[1]}.save({str(engine)!r})"
    for kind in loading_models.HEAVY:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # TensorFlow never gives memory back
            size, x, want = pool.submit(loading_models.write_heavy, model, kind, options.gigabytes).result()
        print(f"{kind.__name__.replace('_', ' ')}, {size / 1e9:.2f} GB")
        for name, path, steps in [("load and save", model, saving), ("load the engine", engine, OURS)]:
            cost = measure(path, steps=steps)
            print(f"  {name}: {cost}, peak memory {cost.peak_bytes / size:.2f} times the weights", flush=True)
        np.testing.assert_allclose(graphkiln.load(engine, device="cpu").run({"x": x})["y"], want, rtol=1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = {each.__name__: each for each in (beside, growth, memory)}
    parser.add_argument("command", choices=commands)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--openvino", metavar="PYTHON", default=sys.executable)
    parser.add_argument("--rounds", type=int, default=3, help="the fastest counts")
    parser.add_argument("--blocks", type=int, default=40, help="in the smaller model of each kind")
    parser.add_argument("--gigabytes", type=float, default=2.4576, help="of weights; the default is 600,000 x 1,024")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        commands[options.command](options, Path(folder))


if __name__ == "__main__":
    main()
