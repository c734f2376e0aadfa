import pytest

from tests.support.devices import CUDA_DEVICES


@pytest.fixture(params=CUDA_DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def buffers_apart(request, monkeypatch):
    if request.config.getoption("--apart"):
        from graphkiln.runtime.cuda.schedule import Schedule
        from tests.runtime.cuda.apart import kept_apart

        monkeypatch.setattr(Schedule, "steps", kept_apart(Schedule.steps))
