import pytest

from tests.support.devices import CUDA_DEVICES


@pytest.fixture(params=CUDA_DEVICES)
def device(request):
    return request.param
