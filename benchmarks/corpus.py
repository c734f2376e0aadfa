"""Time `Engine.run` beside TensorFlow on the CPU, on public models.

python benchmarks/corpus.py CORPUS                       the trained models of applications
python benchmarks/corpus.py CORPUS --group small_model fixture
python benchmarks/corpus.py CORPUS/mtcnn --enlarge 2     one case, on a picture of twice the height and width

A case is a folder with a model, its case.json, and its inputs in io.npz. Both sides are in FP32 with their default
settings, and take turns, so that both meet the same load. A case whose answers differ is not timed.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.config_pb2 import CallableOptions

import graphkiln

TURNS = 8
SETTLING_SECONDS = 0.005  # for the threads of the side before to stop spinning


def graphkiln_call(model, case, inputs):
    where = ("signature", "tags", "outputs") if case["kind"] == "saved_model" else ("inputs", "outputs")
    engine = graphkiln.load(model, device="cpu", **{key: case.get(key) for key in where})
    return lambda: engine.run(inputs)


def tensorflow_call(model, case, inputs):
    """The way that Keras called a session. It is the fastest: given feeds, `make_callable` only wraps `Session.run`."""
    session = tf.Session(graph=tf.Graph(), config=tf.ConfigProto(allow_soft_placement=True))
    feeds, fetches = list(inputs), case["outputs"]
    with session.graph.as_default():
        if case["kind"] == "saved_model":
            meta = tf.saved_model.load(session, case.get("tags", ["serve"]), str(model), clear_devices=True)
            signature = meta.signature_def[case["signature"]]
            feeds = [signature.inputs[key].name for key in feeds]
            fetches = [signature.outputs[key].name if key in signature.outputs else key for key in fetches]
        elif case["kind"] == "checkpoint":
            saver = tf.train.import_meta_graph(str(model), clear_devices=True)
            saver.restore(session, str(model.with_name(Path(case["checkpoint"]).name)))
        elif model.suffix == ".pbtxt":
            tf.import_graph_def(text_format.Parse(model.read_text(), tf.GraphDef()), name="")
        else:
            tf.import_graph_def(tf.GraphDef.FromString(model.read_bytes()), name="")
    call, arrays = session._make_callable_from_options(CallableOptions(feed=feeds, fetch=fetches)), inputs.values()
    return lambda: call(*arrays)


def read_inputs(folder, case, repeat, enlarge):
    def grown(array):
        array = array.astype(object) if array.dtype.kind == "S" else array
        if array.ndim in (3, 4) and enlarge > 1:
            array = array.repeat(enlarge, -3).repeat(enlarge, -2)
        return np.concatenate([array] * repeat) if array.ndim and repeat > 1 else array

    with np.load(folder / "io.npz") as file:
        return {name: grown(file[f"in/{name}"]) for name in case["inputs"]}


def agree(got, want, strict):
    """By the corpus's own bar. Where it is not `strict`, two builds of TensorFlow differ as much."""
    want = np.asarray(want, got.dtype)
    if got.shape == want.shape and not strict:
        return np.linalg.norm(got.astype(float) - want) < 0.25 * np.linalg.norm(want)
    if got.shape != want.shape or got.dtype.kind not in "fc":
        return np.array_equal(got, want)
    return np.allclose(got, want, rtol=1e-3, atol=1e-4 * np.abs(want[np.isfinite(want)]).max(initial=1), equal_nan=True)


def median_ms(calls, seconds):
    times = [[] for _ in calls]
    for _ in range(TURNS):
        for call, taken in zip(calls, times, strict=True):
            time.sleep(SETTLING_SECONDS)
            call()
            end = time.perf_counter() + seconds / TURNS / len(calls)
            while (start := time.perf_counter()) < end:
                call()
                taken.append(time.perf_counter() - start)
    return [statistics.median(taken) * 1e3 for taken in times]


def measure(folder, case, args):
    """The two times, or why there are none."""
    inputs = read_inputs(folder, case, args.repeat, args.enlarge)
    try:
        theirs = tensorflow_call(folder / case["model"], case, inputs)
        wanted = theirs()
    except (tf.errors.OpError, ValueError):
        return "TensorFlow refuses it"
    if not case.get("strict", True):  # TensorFlow's answers are then far from its own with oneDNN off, which are kept
        if args.repeat > 1 or args.enlarge > 1:
            return "it has no right answer for other inputs"
        with np.load(folder / "io.npz") as file:
            wanted = [file[f"out/{key}"] for key in case["outputs"]]
    ours = graphkiln_call(folder / case["model"], case, inputs)
    try:
        got = ours()
    except graphkiln.InputError:
        return "graphkiln refuses it"
    if not all(
        agree(got[key], want, case.get("strict", True)) for key, want in zip(case["outputs"], wanted, strict=True)
    ):
        return "the answers differ"
    return median_ms([ours, theirs], args.seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="each is a case, or holds cases")
    parser.add_argument("--group", nargs="+", default=["application"], help="which cases to take from such a folder")
    parser.add_argument("--seconds", type=float, default=2, help="for each case")
    parser.add_argument("--repeat", type=int, default=1, help="make each batch this many times as large")
    parser.add_argument("--enlarge", type=int, default=1, help="make each picture this many times as high and wide")
    parser.add_argument("--outputs", nargs="+", help="keys or nodes, in place of the case's own")
    args = parser.parse_args()
    print("| Model | graphkiln, ms | TensorFlow, ms | Times as fast |\n|---|---:|---:|---:|")
    ratios = []
    for folder in args.folders:
        for path in sorted([*folder.glob("case.json"), *folder.glob("*/case.json")]):
            case = json.loads(path.read_bytes())
            if path.parent != folder and case.get("group") not in args.group:
                continue
            result = measure(path.parent, case | {"outputs": args.outputs or case["outputs"]}, args)
            if isinstance(result, str):
                print(f"| {path.parent.name} | | | {result} |", flush=True)
                continue
            ours, theirs = result
            ratios.append(theirs / ours)
            print(f"| {path.parent.name} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} |", flush=True)
    if not ratios:
        sys.exit("No case was timed.")
    print(f"| Geometric mean of {len(ratios)} | | | {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()
