"""Time the models that loop, or take strings, beside TensorFlow on the CPU.

python benchmarks/host_ops.py CASE...     a case is a folder of the corpus or the zoo, with case.json and io.npz

The two take turns, so that both meet the same load. TensorFlow runs a session with its default options.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

import graphkiln

TURNS = 8


def both(folder, case, inputs, outputs):
    """A call of each on `inputs`."""
    session, model = tf.Session(graph=tf.Graph()), folder / case["model"]
    with session.graph.as_default():
        if case["kind"] == "saved_model":
            tags = case.get("tags", ["serve"])
            signature = tf.saved_model.load(session, tags, str(model)).signature_def[case["signature"]]
            feeds = [signature.inputs[key].name for key in inputs]
            fetches = [signature.outputs[key].name if key in signature.outputs else f"{key}:0" for key in outputs]
            where = {"signature": case["signature"], "tags": tags, "outputs": outputs}
        else:
            tf.import_graph_def(tf.GraphDef.FromString(model.read_bytes()), name="")
            feeds, fetches = ([name if ":" in name else f"{name}:0" for name in names] for names in (inputs, outputs))
            where = {"inputs": list(inputs), "outputs": outputs}
    engine, call = graphkiln.load(model, device="cpu", **where), session.make_callable(fetches, feeds)
    return lambda: engine.run(inputs), lambda: call(*inputs.values())


def medians(calls, seconds):
    """For each call: the time that passes, and the CPU time of all threads."""
    times = [[] for _ in calls]
    for _ in range(TURNS):
        for call, taken in zip(calls, times, strict=True):
            call()
            end = time.perf_counter() + seconds / TURNS / len(calls)
            while (start := time.perf_counter()) < end:
                cpu = time.process_time()
                call()
                taken.append((time.perf_counter() - start, time.process_time() - cpu))
    return [np.median(taken, 0) * 1e3 for taken in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--seconds", type=float, default=3, help="for each case")
    parser.add_argument("--repeat", type=int, default=1, help="make each batch this many times as large")
    parser.add_argument("--outputs", nargs="+", help="keys or nodes, in place of the case's own")
    args = parser.parse_args()
    print(
        "| Model | graphkiln, ms | TensorFlow, ms | graphkiln, CPU ms | TensorFlow, CPU ms |\n|---" + "|---:" * 4 + "|"
    )
    for folder in args.cases:
        case = json.loads((folder / "case.json").read_text())
        with np.load(folder / "io.npz") as file:
            inputs = {name: file[f"in/{name}"] for name in case["inputs"]}
        inputs = {name: each.astype(object) if each.dtype.kind == "S" else each for name, each in inputs.items()}
        if args.repeat > 1:
            inputs = {name: np.concatenate([each] * args.repeat) for name, each in inputs.items()}
        ours, theirs = medians(both(folder, case, inputs, args.outputs or case["outputs"]), args.seconds)
        print(f"| {folder.name} | {ours[0]:.2f} | {theirs[0]:.2f} | {ours[1]:.2f} | {theirs[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
