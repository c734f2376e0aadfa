import pytest

CUDA_DEVICES = [
    pytest.param("interpreter", marks=pytest.mark.interpreter),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
DEVICES = ["cpu", *CUDA_DEVICES]
