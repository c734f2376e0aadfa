"""`graphkiln build` and `graphkiln run`, as a user types them."""

import json

import numpy as np
import pytest
from PIL import Image

from examples.training.shapes import draw
from tests.support.commands import run_command
from tests.support.paths import EXAMPLES, GRAPH_DEF, SAVED_MODEL

QUICK = ("--device", "cpu", "--reference", "graph")
PICTURES, LABELS = draw(np.random.RandomState(3), 100)


@pytest.fixture(autouse=True)
def in_a_folder_with_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("samples.npz", picture=PICTURES)


def test_a_built_engine_gives_tensorflows_answers(capsys):
    status, printed, _ = run_command(capsys, "build", SAVED_MODEL, "-o", "model.engine", *QUICK)
    titles = [line.split()[0] for line in printed.splitlines() if not line.startswith(" ")]
    assert (status, titles) == (0, ["Input", "Output", "Precision", "Verified", "Size", "Speed", "Note", "Built"])
    recorded = np.load(EXAMPLES / "answers/shapes_tf2.npz")
    np.save("pictures.npy", np.tile(recorded["picture"], (9, 1, 1)))
    assert run_command(capsys, "run", "model.engine", "--samples", "pictures.npy", "-o", "out.npz")[0] == 0
    np.testing.assert_allclose(
        np.load("out.npz")["probabilities"], np.tile(recorded["probabilities"], (9, 1)), atol=1e-3
    )


def test_int8_leaves_a_calibration_for_a_later_build(capsys, tmp_path):
    np.savetxt("labels.txt", LABELS, "%d")
    options = ("--precision", "int8", "--samples", "samples.npz", "--labels", "labels.txt", "--report", "report.html")
    status, printed, _ = run_command(capsys, "build", GRAPH_DEF, "-o", "a.engine", *options, "--json", *QUICK)
    report = json.loads(printed)
    assert (status, report["precision"], report["verified_on"]) == (0, "int8", "50 held-out samples")
    assert (tmp_path / "report.html").exists()
    later = run_command(
        capsys, "build", GRAPH_DEF, "-o", "b.engine", "--calibration", "a.engine.calibration.json", *QUICK
    )
    assert "for cpu in int8" in later[1]


def test_a_plan_for_another_device_is_not_timed_on_this_one(capsys):
    options = ("--precision", "fp16", "--target", "cuda", "--samples", "samples.npz", *QUICK)
    status, printed, _ = run_command(capsys, "build", GRAPH_DEF, "-o", "model.engine", *options)
    assert (status, "Speed" in printed, "for cuda in fp16" in printed) == (0, False, True)


def test_a_failing_engine_is_not_written_unless_forced(capsys, tmp_path):
    command = ("build", GRAPH_DEF, "-o", "model.engine", "--precision", "bf16", "--max-error", "1e-6", *QUICK)
    (tmp_path / "model.engine").write_text("the engine in production")
    status, printed, error = run_command(capsys, *command)
    assert (status, printed, (tmp_path / "model.engine").read_text()) == (1, "", "the engine in production")
    assert "The first node that diverges is" in error
    status, printed, _ = run_command(capsys, *command, "--force")
    assert (status, "Forced" in printed) == (0, True)


@pytest.mark.parametrize(
    "arguments",
    [
        ("build", GRAPH_DEF, "--samples", "samples.npz", "-o", "samples.npz"),
        ("build", GRAPH_DEF, "--samples", "samples.npz", "-o", "model.engine", "--report", "samples.npz"),
        ("run", GRAPH_DEF, "--samples", "samples.npz", "-o", "samples.npz"),
    ],
)
def test_no_command_writes_over_what_it_reads(capsys, arguments):
    status, _, error = run_command(capsys, *arguments)
    assert (status, "would destroy" in error, len(np.load("samples.npz")["picture"])) == (2, True, 100)


def test_run_takes_pictures_in_the_order_of_their_names(capsys, tmp_path):
    (tmp_path / "photos").mkdir()
    for number, picture in enumerate(PICTURES[:12]):
        Image.fromarray((picture.clip(0, 1) * 255).astype(np.uint8)).save(f"photos/{number:02}.png")
    assert run_command(capsys, "run", GRAPH_DEF, "--samples", "photos", "--scaling", "0..1", "-o", "out.npz")[0] == 0
    assert np.load("out.npz")["probabilities"].argmax(1).tolist() == LABELS[:12].tolist()


def test_no_rows_give_an_empty_answer_but_verify_nothing(capsys):
    np.save("none.npy", PICTURES[:0])
    assert run_command(capsys, "run", GRAPH_DEF, "--samples", "none.npy", "--scaling", "-1..1", "-o", "out.npz")[0] == 0
    assert np.load("out.npz")["probabilities"].shape == (0, 4)
    status, _, error = run_command(capsys, "build", GRAPH_DEF, "--samples", "none.npy", "-o", "model.engine", *QUICK)
    assert (status, "There are no samples" in error) == (2, True)


def test_run_takes_the_request_that_a_client_would_send(capsys):
    assert run_command(capsys, "run", GRAPH_DEF, "--samples", EXAMPLES / "request.json", "-o", "out.npz")[0] == 0
    assert np.load("out.npz")["probabilities"].argmax(1).tolist() == [3]
