import pytest

CUDA_DEVICES = [
    pytest.param("interpreter", marks=pytest.mark.interpreter),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
DEVICES = ["cpu", *CUDA_DEVICES]
LIBRARY_DEVICES = [pytest.param(f"{each.values[0]}-library", marks=each.marks) for each in CUDA_DEVICES]
