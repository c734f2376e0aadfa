"""Random small graphs give TensorFlow's answers, both as they are lowered and once they are rewritten."""

import pytest

from graphkiln import rewrite
from tests.support.answers import assert_same
from tests.support.devices import CUDA_DEVICES
from tests.support.graphs import tensorflow_answers, trace

programs = pytest.importorskip("tests.rewrite.programs")

SEEDS = {"cpu": 25, "interpreter": 2, "cuda": 8}
RUNS = [
    pytest.param(*device.values, seed, marks=device.marks)
    for device in [pytest.param("cpu"), *CUDA_DEVICES]
    for seed in range(SEEDS[device.values[0]])
]


@pytest.mark.parametrize(("device", "seed"), RUNS)
@pytest.mark.parametrize("family", programs.FAMILIES)
def test_answers_are_tensorflows(family, device, seed, tmp_path, monkeypatch):
    program = programs.Program(family, seed)
    print(program)  # shown if it fails
    arrays, shape = [program.array], program.array.shape
    stated = [shape, [None, *shape[1:]], [*[None] * (len(shape) - 1), shape[-1]]][seed % 3]
    traced = trace(program, arrays, [stated])
    wanted = tensorflow_answers(traced, arrays)
    for rules in (rewrite.RULES, ()):
        monkeypatch.setattr(rewrite, "RULES", rules)
        for got, want in zip(traced.run(tmp_path, arrays, device=device, precision="fp32"), wanted, strict=True):
            assert_same(got, want)
