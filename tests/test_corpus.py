"""Public models, byte for byte as published, against TensorFlow's answers. They are not part of the project."""

import json

import numpy as np
import pytest

import graphkiln
from tests.support.paths import SHARED

CASES = sorted(path.parent.name for path in SHARED.glob("corpus/*/case.json"))  # with none, the test is skipped


@pytest.mark.parametrize("name", CASES)
def test_answers_are_tensorflows(name):
    folder = SHARED / "corpus" / name
    case = json.loads((folder / "case.json").read_bytes())
    options = ("signature", "tags") if case["kind"] == "saved_model" else ("inputs", "outputs")
    engine = graphkiln.load(folder / case["model"], device="cpu", **{key: case.get(key) for key in options})
    assert engine.source_kind == case["kind"]
    with np.load(folder / "io.npz") as arrays:
        answers = engine.run({key: arrays[f"in/{key}"] for key in case["inputs"]})
        for key in case["outputs"]:
            assert_close(answers[key], arrays[f"out/{key}"], case.get("strict", True))


def assert_close(got, want, strict):
    """By the corpus's own bar. Where it is not `strict`, two builds of TensorFlow differ as much."""
    got = got.astype("S") if want.dtype.kind == "S" else got
    assert got.shape == want.shape
    assert got.dtype == want.dtype or want.dtype.kind == "S"
    if not strict:
        assert np.linalg.norm(got.astype(float) - want) < 0.25 * np.linalg.norm(want)
    elif want.dtype.kind in "fc":
        relative, absolute = (1e-2, 1e-2) if want.dtype == np.float16 else (1e-3, 1e-4)
        scale = np.abs(want[np.isfinite(want)]).max(initial=1.0)
        np.testing.assert_allclose(got, want, rtol=relative, atol=absolute * scale)
    else:
        np.testing.assert_array_equal(got, want)
