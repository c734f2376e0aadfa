"""Export each case in the formats that suit it, and compare with TensorFlow's recorded answers.

    python -m benchmarks.exports CASE...

A case is a folder with a model, a case.json that describes it, and an io.npz of inputs and answers.
"""

import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnxruntime

import graphkiln
from graphkiln.export import export, portion
from graphkiln.verify.subject import Subject

Arrays = Mapping[str, np.ndarray]

LIMIT = 1e-3


def compared(got: Arrays, want: Arrays) -> str:
    error = max(np.abs(got[name] - each).max() / np.abs(each).max() for name, each in want.items())
    return f"{'right' if error < LIMIT else 'WRONG'}, largest error {error:.1e} of the largest value"


def in_tensorflow(folder: Path, inputs: Arrays) -> Arrays:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(folder))
    answers = loaded.signatures["serving_default"](**{name: tf.constant(x) for name, x in inputs.items()})
    return {name: each.numpy() for name, each in answers.items()}


def past_host_ops(path: Path, inputs: Arrays, **where: object) -> Arrays:
    """What reaches the largest part of the model."""
    model, _ = portion.without_checks(graphkiln.load(path, device="cpu", **where).model)
    part = portion.largest_part(model)
    return dict(zip(part.model.signature.inputs, Subject(model, {}).tap(part.sources)(inputs).values(), strict=True))


def results(folder: Path, scratch: Path) -> Iterator[str]:
    case = json.loads((folder / "case.json").read_text())
    with np.load(folder / "io.npz") as io:
        inputs, want = ({key.partition("/")[2]: io[key] for key in io if key.startswith(at)} for at in ("in/", "out/"))
    path = folder / case["model"]
    where = {} if case["signature"] else {"inputs": case["inputs"], "outputs": case["outputs"]}
    options = {"samples": inputs, "reference": "graph", **where}
    if case["kind"] == "checkpoint":
        export(path, scratch / "saved", "savedmodel", **options)
        yield f"SavedModel in TensorFlow: {compared(in_tensorflow(scratch / 'saved', inputs), want)}"
        return
    signature = export(path, scratch / "m.onnx", "onnx", largest_part=True, **options).signature
    fed = inputs if inputs.keys() == signature.inputs.keys() else past_host_ops(path, inputs, **where)
    answers = onnxruntime.InferenceSession(scratch / "m.onnx").run(None, dict(fed))
    yield f"ONNX in ONNX Runtime: {compared(dict(zip(signature.outputs, answers, strict=True)), want)}"
    plan = scratch / "m.plan"
    export(path, plan, "tensorrt", largest_part=True, precision="fp16", compute_capability="7.5", **options)
    yield f"FP16 plan for compute capability 7.5: built, {plan.stat().st_size / 1e6:.0f} MB"


def main() -> None:
    failed = False
    for folder in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                for line in results(folder, Path(scratch)):
                    print(f"{folder.name}: {line}", flush=True)
                    failed |= "WRONG" in line
            except graphkiln.GraphkilnError as error:
                print(f"{folder.name}: REFUSED. {error}", flush=True)
                failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
