"""Files that a released version wrote work for ever. Never write them again to make these tests pass."""

import numpy as np
import pytest

import graphkiln
from graphkiln.engine.file import FORMAT_VERSION
from tests.engine.freeze import FROZEN
from tests.support.devices import DEVICES
from tests.support.nets import images, relative_error

# Against TensorFlow. That of 8 bits is the limit that a build holds them to.
TOLERANCES = {"fp32": 1e-5, "tf32": 3e-3, "fp16": 3e-3, "int8": 5e-2}


def assert_answers(engine, path):
    with np.load(path) as arrays:
        inputs, outputs = (
            {key.removeprefix(side): arrays[key] for key in arrays if key.startswith(side)} for side in ("in/", "out/")
        )
    got = engine.run(inputs)
    assert got.keys() == outputs.keys()
    for name, want in outputs.items():
        assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape)
        assert relative_error(got[name], want) < TOLERANCES[engine.precision]


def test_every_version_has_its_files():
    assert {path.parent.name for path in FROZEN.glob("*/*.engine")} == {f"v{n + 1}" for n in range(FORMAT_VERSION)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", sorted(FROZEN.glob("*/*.engine")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_an_old_engine_gives_its_answers_and_its_report(path, device):
    engine = graphkiln.load(path, device=device)
    assert_answers(engine, path.with_suffix(".npz"))
    assert "against TensorFlow" in str(engine.report)


@pytest.mark.parametrize("path", sorted(FROZEN.glob("*/*.calibration.json")), ids=lambda path: path.parent.name)
def test_an_old_calibration_builds_the_same_engine(path):
    engine = graphkiln.build(path.with_name("towers.pb"), device="cpu", calibration=path, reference="graph")
    assert {layer.precision for layer in engine.report.layers} == {"int8"}
    inputs = {"image": images(3)}
    want = graphkiln.load(path.with_name("int8.engine"), device="cpu").run(inputs)["y"]
    assert relative_error(engine.run(inputs)["y"], want) < TOLERANCES["fp16"]
