"""Find the device to run on."""

import ctypes
import importlib.util
import logging
from typing import TYPE_CHECKING

from graphkiln.errors import DeviceError, InputError, listing

if TYPE_CHECKING:
    from graphkiln.runtime.cuda.backend import CudaBackend
    from graphkiln.runtime.tensorrt.backend import TensorRtBackend

TENSORRT = "tensorrt"
"""The GPU, through TensorRT. It is never chosen for "auto"."""
DEVICES = ("auto", "cpu", TENSORRT, "cuda", "cuda-library")
"""The last uses none of our kernels, as on a card that is too old for them."""
INTERPRETERS = ("interpreter", "interpreter-library")
"""The last two, with the CPU standing in for a GPU. They are slow, and are there for tests."""

log = logging.getLogger(__name__)


def open_accelerator(device: str, precision: str) -> "CudaBackend | TensorRtBackend | None":
    """None stands for the CPU."""
    if device not in (*DEVICES, *INTERPRETERS):
        raise InputError(f"Unknown device {device!r}. Choose from {listing(DEVICES)}.")
    if device == "cpu" or (device == "auto" and not has_driver()):
        return None
    if device == TENSORRT:
        return _open_tensorrt(precision)
    try:
        return _open_cuda(device, precision)
    except DeviceError as error:
        if device != "auto":
            raise
        log.warning("Running on the CPU. %s", error)
        return None


def has_driver() -> bool:
    """Asked first, since importing PyTorch takes seconds."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def _open_tensorrt(precision: str) -> "TensorRtBackend":
    from graphkiln.runtime.tensorrt import backend, execution, library

    library.module()
    execution.check_card()
    return backend.TensorRtBackend(precision)


def _open_cuda(device: str, precision: str) -> "CudaBackend":
    if device not in INTERPRETERS and not has_driver():
        raise DeviceError("No NVIDIA GPU was found. Check that `nvidia-smi` lists one, or use the device 'cpu'.")
    if not all(importlib.util.find_spec(name) for name in ("cuda", "joblib", "torch", "triton")):
        raise DeviceError("The GPU engine is not installed. Add it with: pip install 'graphkiln[gpu]'")
    from graphkiln.runtime.cuda.backend import CudaBackend

    return CudaBackend(precision, interpreted=device in INTERPRETERS, own_kernels=not device.endswith("-library"))
