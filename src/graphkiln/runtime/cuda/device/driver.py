"""Calls into NVIDIA's driver, with its status codes as exceptions."""

from typing import Any

from cuda.bindings import driver as cu

from graphkiln.errors import DeviceError

OUT_OF_MEMORY = "The GPU is out of memory. Use a smaller batch, or free some of it."


def checked(result: tuple[Any, ...]) -> Any:
    """What a call of the driver gives, after its status."""
    status = result[0]
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceError(OUT_OF_MEMORY)
    if status:
        raise DeviceError(f"The GPU failed: {cu.cuGetErrorString(status)[1].decode()} ({status.name}).")
    return result[-1]
