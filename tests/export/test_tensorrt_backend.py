"""All but execution runs anywhere: plans are really built, and the CPU stands in for the card that would run them."""

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime.cpu import CpuRunner
from graphkiln.runtime.devices import has_driver
from graphkiln.runtime.tensorrt import backend, execution
from graphkiln.runtime.tensorrt.dialect import in_dialect
from tests.export import models
from tests.support import nets
from tests.support.commands import run_command
from tests.support.graphs import tensorflow_answers


@pytest.fixture
def profiles(monkeypatch):
    """Of the plans that have been built."""
    built, graphs = [], {}

    def compile_plan(model, profile, real=backend.compile_plan, **options):
        plan = real(model, profile, capability="8.6", **options)
        built.append({name: str(each) for name, each in profile.shapes.items()})
        graphs[plan] = in_dialect(model.graph)
        return plan

    monkeypatch.setattr(execution, "check_card", lambda: None)
    monkeypatch.setattr(backend, "compile_plan", compile_plan)
    monkeypatch.setattr(backend, "LoadedPlan", lambda plan, _: CpuRunner(graphs[plan]))
    return built


def test_one_saved_plan_serves_every_batch(tmp_path, profiles, caplog):
    model = nets.towers(tmp_path / "model.pb")
    engine = graphkiln.build(**model, device="tensorrt", precision="fp16", shapes={"image": "1..16x8x8x3"})
    engine.save(tmp_path / "m.engine")
    loaded = graphkiln.load(tmp_path / "m.engine", device="tensorrt")
    loaded.prepare()
    for count in (1, 5, 16):
        loaded.run({"image": nets.images(count)})
    assert "No TensorRT plan" not in caplog.text
    assert loaded.run({"image": nets.images(17)})["y"].shape == (17, 10)
    assert "No TensorRT plan takes [17, 8, 8, 3]" in caplog.text
    assert (loaded.device, profiles) == ("tensorrt", [{"input0": "1..16x8x8x3"}])


@pytest.mark.parametrize(("function", "make"), models.FAMILIES[1:])
def test_what_tensorrt_would_get_wrong_stays_on_the_cpu(tmp_path, profiles, function, make):
    model, traced = models.written(tmp_path, function, [make(1)])
    engine = graphkiln.load(**model, device="tensorrt")
    for got, want in zip(engine.run({"x0": make(2)}).values(), tensorflow_answers(traced, [make(2)]), strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-5)
    assert {each.where for each in engine.executor.plan.segments} == {"cpu", "tensorrt"} and profiles
    if function is models.transformer:
        with pytest.raises(graphkiln.InputError, match="an index is negative"):
            engine.run({"x0": -make(2)})


def test_a_fault_is_a_refused_build(tmp_path, profiles, monkeypatch):
    def wrong_past_one_row(plan, signature, load=backend.LoadedPlan):
        run = load(plan, signature)
        return lambda arrays: [each[:1].repeat(len(each), 0) for each in run(arrays)]

    monkeypatch.setattr(backend, "LoadedPlan", wrong_past_one_row)
    with pytest.raises(graphkiln.VerificationError):
        graphkiln.build(**nets.towers(tmp_path / "model.pb"), device="tensorrt")


@pytest.mark.skipif(has_driver(), reason="this machine has a GPU")
def test_it_says_when_there_is_no_card(tmp_path, capsys):
    path = nets.towers(tmp_path / "model.pb")["path"]
    status, _, err = run_command(capsys, "build", path, "-o", tmp_path / "m.engine", "--backend", "tensorrt")
    assert status == 2 and "No NVIDIA GPU" in err


@pytest.mark.skipif(not has_driver(), reason="running a TensorRT plan needs an NVIDIA GPU")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_plans_run(tmp_path, precision):
    pytest.importorskip("tensorrt", reason="TensorRT-RTX does not run plans on data-centre cards")
    model = nets.towers(tmp_path / "model.pb")
    engine = graphkiln.build(**model, device="tensorrt", precision=precision, samples=nets.images(64))
    want = graphkiln.load(**model, device="cpu").run({"image": nets.images(5, 1)})["y"]
    assert nets.relative_error(engine.run({"image": nets.images(5, 1)})["y"], want) < 5e-2
