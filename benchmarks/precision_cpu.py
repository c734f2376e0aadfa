"""INT8 on the CPU at batch 1, beside TensorFlow and FP32 ONNX Runtime, by turns in one process.

    python -m benchmarks.precision_cpu CASE...

A case is a folder with a `case.json` that names its model, and an `io.npz` with its inputs under `in/`. The build is
forced, since this times models whose weights may be random. The last column says whether it would have been refused.
"""

import argparse
import json
from contextlib import closing
from pathlib import Path

import numpy as np

import graphkiln
from graphkiln.engine.pipeline import open_model
from graphkiln.verify.reference import Reference
from graphkiln.verify.subject import Subject
from graphkiln.verify.timing import median_ms, timer


def compare(folder, rounds):
    path = folder / json.loads((folder / "case.json").read_text())["model"]
    with np.load(folder / "io.npz") as arrays:
        samples = {key.removeprefix("in/"): arrays[key] for key in arrays if key.startswith("in/")}
    int8 = graphkiln.build(path, device="cpu", precision="int8", samples=samples, reference="graph", force=True)
    fp32, opened = graphkiln.load(path, device="cpu"), open_model(path)
    inputs = {name: array[:1] for name, array in zip(fp32.inputs, fp32.model.signature.arrange(samples), strict=True)}
    with closing(Reference(Subject(opened.recipe.model, {}))) as tensorflow:
        tensorflow.use_tensorflow(opened.source, opened.graph, None, "tensorflow")
        ours = [timer(Subject(each.model, {}, each.executor), inputs) for each in (fp32, int8)]
        timers = [lambda: tensorflow.timed(inputs)[1], *ours]
        *theirs, ms = np.median([median_ms(timers) for _ in range(rounds)], 0)
    cells = [f"{each:.1f} ms ({each / ms:.1f}x)" for each in theirs]
    print("", folder.name, *cells, f"{ms:.1f} ms", "yes" if int8.report.forced else "no", "", sep=" | ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(" | Model | TensorFlow | ONNX Runtime, FP32 | INT8 | Refused |")
    for folder in options.cases:
        compare(folder, options.rounds)


if __name__ == "__main__":
    main()
