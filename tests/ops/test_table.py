import pytest

from graphkiln.runtime import placement
from tests.ops import record, table
from tests.support.answers import assert_same
from tests.support.devices import DEVICES, LIBRARY_DEVICES


def pytest_generate_tests(metafunc):
    recorded = metafunc.config.getoption("recorded")
    metafunc.parametrize("name", record.read(recorded) if recorded else table.cases())


@pytest.fixture
def recording(name, pytestconfig):
    recorded = pytestconfig.getoption("recorded")
    return record.read(recorded)[name] if recorded else table.record(name)


@pytest.mark.parametrize("device", [*DEVICES, *LIBRARY_DEVICES])
def test_answers_are_tensorflows(recording, device, tmp_path, monkeypatch):
    # Or the plan would keep these small cases off the GPU wherever they have a step on the host.
    monkeypatch.setattr(placement._Surveyor, "_is_heavy", lambda self, node: not node.outputs[0].is_graph_output())
    # The CUDA back end fixes every shape itself, so one form of the graph is enough for it.
    forms = [recording.free, recording.fixed] if recording.free else [recording.fixed]
    for traced in forms if device == "cpu" else forms[:1]:
        answers = traced.run(tmp_path, recording.arrays, device=device, precision="fp32")
        for got, want in zip(answers, recording.answers, strict=True):
            assert_same(got, want)
