"""Models that people have published and used are healthy."""

import json

import numpy as np
import pytest

import graphkiln
from tests.support.paths import SHARED

CASES = {path.parent: json.loads(path.read_text()) for path in sorted(SHARED.glob("corpus/*/case.json"))}
NETWORKS = [folder for folder, case in CASES.items() if case["group"] in ("application", "small_model")]


@pytest.mark.parametrize("folder", NETWORKS, ids=lambda folder: folder.name)
def test_check_finds_nothing(folder):
    case = CASES[folder]
    keys = ("signature", "tags") if case["kind"] == "saved_model" else ("inputs", "outputs")
    with np.load(folder / "io.npz") as arrays:
        samples = {key.removeprefix("in/"): arrays[key] for key in arrays if key.startswith("in/")}
    for given in (None, samples):
        assert (
            graphkiln.check(folder / case["model"], samples=given, **{key: case.get(key) for key in keys}).findings
            == []
        )
