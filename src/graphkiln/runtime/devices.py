"""Find the device to run on."""

import ctypes
import functools
import importlib.util
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from graphkiln.errors import DeviceError, InputError, install_command, listing

if TYPE_CHECKING:
    from graphkiln.runtime.cuda.backend import CudaBackend
    from graphkiln.runtime.tensorrt.backend import TensorRtBackend

TENSORRT = "tensorrt"
"""The GPU, through TensorRT. It is never chosen for "auto"."""
DEVICES = ("auto", "cpu", TENSORRT, "cuda", "cuda-library")
"""The last uses none of our kernels, as on a card that is too old for them."""
INTERPRETERS = ("interpreter", "interpreter-library")
"""The last two, with the CPU standing in for a GPU. They are slow, and are there for tests."""

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_NO_DEVICE = 100  # of CUDA's error codes

log = logging.getLogger(__name__)


def open_accelerator(device: str, precision: str) -> "CudaBackend | TensorRtBackend | None":
    """None stands for the CPU."""
    if device not in (*DEVICES, *INTERPRETERS):
        raise InputError(f"Unknown device {device!r}. Choose from {listing(DEVICES)}.")
    if device == "cpu" or (device == "auto" and _driver_status() is None and not _has_card()):
        return None
    if device == TENSORRT:
        return _open_tensorrt(precision)
    try:
        return _open_cuda(device, precision)
    except DeviceError as error:
        if device != "auto":
            raise
        _warn_once(f"Running on the CPU. {error}")
        return None


def has_driver() -> bool:
    """Asked first, since importing PyTorch takes seconds."""
    return _driver_status() == 0


def require_gpu(otherwise: str = "") -> None:
    if (status := _driver_status()) == 0:
        return
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
    if status == _NO_DEVICE and hidden is not None:
        raise DeviceError(f"CUDA_VISIBLE_DEVICES={hidden!r} hides every GPU. Run `unset CUDA_VISIBLE_DEVICES`.")
    if status not in (None, _NO_DEVICE):
        raise DeviceError(f"NVIDIA's driver does not start, with CUDA error {status}. `nvidia-smi` says more.")
    if _has_card():
        raise DeviceError(
            "This machine has an NVIDIA GPU, but no driver offers it. Install one until `nvidia-smi` lists the card. "
            "A container also needs `docker run --gpus all`."
        )
    raise DeviceError(f"No NVIDIA GPU was found. Check that `nvidia-smi` lists one.{otherwise}")


def _driver_status() -> int | None:
    """None if there is no driver."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        return None


def _has_card() -> bool:
    """The bus shows a card that has no driver, and one that a container was not given."""
    try:
        nvidias = (each for each in _PCI_DEVICES.iterdir() if (each / "vendor").read_text().startswith(_NVIDIA))
        return any((each / "class").read_text().startswith(_DISPLAY_CLASS) for each in nvidias)
    except OSError:
        return False


@functools.cache
def _warn_once(message: str) -> None:
    """A build or a server opens many engines."""
    log.warning("%s", message)


def _open_tensorrt(precision: str) -> "TensorRtBackend":
    from graphkiln.runtime.tensorrt import backend, execution, library

    library.module()
    execution.check_card()
    return backend.TensorRtBackend(precision)


def _open_cuda(device: str, precision: str) -> "CudaBackend":
    if device not in INTERPRETERS:
        require_gpu(otherwise=" To do without, use --device cpu.")
    if not all(importlib.util.find_spec(name) for name in ("cuda", "joblib", "torch", "triton")):
        raise DeviceError(f"The GPU engine is not installed. Add it with: {install_command('gpu')}")
    from graphkiln.runtime.cuda.backend import CudaBackend

    return CudaBackend(precision, interpreted=device in INTERPRETERS, own_kernels=not device.endswith("-library"))
