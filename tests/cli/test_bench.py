"""What `graphkiln bench` times, and what it shows."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import run_command
from tests.support.paths import GRAPH_DEF


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("many.npy", np.zeros((100, 8, 8), np.float32))
    np.save("few.npy", np.zeros((5, 8, 8), np.float32))
    Image.new("L", (20, 20)).save("picture.png")
    return lambda *options: run_command(capsys, "bench", GRAPH_DEF, "--device", "cpu", "--seconds", "0", *options)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ("", 1),
        ("--shape picture=2..64x8x8", 2),
        ("--batch 7", 7),
        ("--samples few.npy", 5),
        ("--samples many.npy", 32),
        ("--samples many.npy --batch 50", 50),
        ("--samples picture.png --scaling 0..1 --batch 3", 3),
    ],
)
def test_the_batch_that_is_timed(bench, options, rows):
    assert json.loads(bench(*options.split(), "--json")[1])["shapes"] == {"picture": [rows, 8, 8]}


def test_a_cpu_step_names_its_slowest_nodes(bench):
    [step] = json.loads(bench("--batch", "64", "--json")[1])["steps"]
    assert list(step["nodes"].values()) == sorted(step["nodes"].values(), reverse=True)
    assert any(name.startswith("network_1/conv") for name in step["nodes"])
