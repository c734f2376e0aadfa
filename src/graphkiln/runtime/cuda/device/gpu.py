"""An NVIDIA GPU. PyTorch supplies its memory, and the driver does the rest."""

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver as cu

from graphkiln.errors import DeviceError
from graphkiln.runtime.cuda import background
from graphkiln.runtime.cuda.device.compiler import Binary, Kernel, compile_all
from graphkiln.runtime.cuda.device.driver import OUT_OF_MEMORY, checked
from graphkiln.runtime.cuda.device.graphs import Function, Graph, Library
from graphkiln.runtime.cuda.device.interface import Copy, Replay, Step, rounded_up
from graphkiln.runtime.cuda.kernels.tactic import Target
from graphkiln.runtime.cuda.store import Store


class Gpu:
    """All work goes to one stream, each call's at once, so programs can share their memory."""

    name = "cuda"

    def __init__(self, store: Store, *, tf32: bool, own_kernels: bool) -> None:
        if not torch.cuda.is_available():
            raise DeviceError("This build of PyTorch cannot use the GPU. Install one for your driver's CUDA version.")
        self._index, self._store = torch.cuda.current_device(), store
        card = torch.cuda.get_device_properties(self._index)
        capability = card.major * 10 + card.minor
        self.target = Target(
            card.name,
            capability,
            card.multi_processor_count,
            card.shared_memory_per_block_optin,
            cycles_per_second=card.clock_rate * 1e3,
            bytes_per_second=card.memory_clock_rate * 1e3 * card.memory_bus_width / 4,  # two transfers in a cycle
            tf32=tf32 and capability >= 80,
            overlaps=capability >= 90,
            own_kernels=own_kernels and capability >= 80,  # for older cards, the language uses no tensor cores
        )
        self._context = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(self._index))))
        self._enter()
        self._stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._library = Library(self.target)
        self._queueing = threading.Lock()
        self._functions: dict[Kernel, Function] = {}
        self._events = list[Any]()  # those that no call is waiting for
        self.is_busy, self._last = False, None  # with the event of the call that was queued last
        self._clock = [checked(cu.cuEventCreate(0)) for _ in range(2)]

    def allocate(self, nbytes: int) -> torch.Tensor:
        try:
            return torch.empty(rounded_up(nbytes), dtype=torch.uint8, device=self._index)
        except torch.OutOfMemoryError:
            raise DeviceError(OUT_OF_MEMORY) from None

    def upload(self, content: np.ndarray) -> torch.Tensor:
        self._enter()
        block = self.allocate(content.nbytes)
        checked(cu.cuMemcpyHtoDAsync(block.data_ptr(), content.ctypes.data, content.nbytes, self._stream))
        checked(cu.cuStreamSynchronize(self._stream))
        return block

    def load(self, kernels: Sequence[Kernel]) -> dict[Kernel, str]:
        self._enter()
        wanted, failures = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._functions], {}
        saved = {kernel: self._store.get(kernel.digest) for kernel in wanted}
        binaries: dict[Kernel, Binary | str] = {k: Binary.from_bytes(each) for k, each in saved.items() if each}
        if missing := [kernel for kernel in wanted if kernel not in binaries]:
            binaries.update(zip(missing, compile_all(missing), strict=True))
        for kernel, binary in binaries.items():
            if isinstance(binary, str):
                failures[kernel] = binary
                continue
            if not saved[kernel]:
                self._store.put(kernel.digest, bytes(binary))
            if binary.shared_memory > self.target.shared_memory:
                failures[kernel] = "it needs more shared memory than the GPU has"
            else:
                self._functions[kernel] = _function(self._index, kernel.name, binary)
        return failures

    def record(self, steps: Sequence[Step]) -> Replay:
        background.leave_if_exiting()
        self._enter()
        try:
            return Graph(steps, self._functions, self._library, self._stream)
        except torch.OutOfMemoryError:
            raise DeviceError(OUT_OF_MEMORY) from None

    def seconds(self, replay: Replay, repeats: int) -> float:
        self._enter()
        start, end = self._clock
        with self._queueing:
            replay()  # keeps the GPU busy while the rest is queued
            checked(cu.cuEventRecord(start, self._stream))
            for _ in range(repeats):
                replay()
            checked(cu.cuEventRecord(end, self._stream))
            checked(cu.cuEventSynchronize(end))
            return checked(cu.cuEventElapsedTime(start, end)) / 1000 / repeats

    def pinned(self, nbytes: int) -> np.ndarray:
        self._enter()
        try:
            return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).numpy()
        except RuntimeError as error:
            raise DeviceError(f"The host cannot pin {nbytes:,} bytes for the GPU. Use a smaller batch.") from error

    def run(self, up: Iterable[Copy], replays: Iterable[Replay], down: Copy) -> None:
        self._enter()
        try:
            done = self._events.pop()
        except IndexError:
            done = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        stream, (source, results) = self._stream, down
        with self._queueing:
            self.is_busy, self._last = True, done
            for address, memory in up:
                checked(cu.cuMemcpyHtoDAsync(address, memory.ctypes.data, memory.nbytes, stream))
            for replay in replays:
                replay()
            checked(cu.cuMemcpyDtoHAsync(results.ctypes.data, source, results.nbytes, stream))
            checked(cu.cuEventRecord(done, stream))
        checked(cu.cuEventSynchronize(done))
        self.is_busy = self.is_busy and self._last is not done
        self._events.append(done)

    def _enter(self) -> None:
        """The driver keeps a context for each thread, and any thread may call."""
        checked(cu.cuCtxSetCurrent(self._context))


@functools.cache
def _function(gpu: int, name: str, binary: Binary) -> Function:
    """Engines share a function only if they have the same binary, so a new version of a model adds none.

    A multiprocessor drains before it splits its cache another way, so small launches all ask for the same split.
    """
    attribute = cu.CUfunction_attribute

    @functools.cache
    def handle(is_small: bool) -> Any:
        function = checked(cu.cuModuleGetFunction(checked(cu.cuModuleLoadData(binary.cubin)), name.encode()))
        settings = {
            attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: binary.shared_memory,
            attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: 100 if is_small else -1,
        }
        for setting in settings.items():
            checked(cu.cuFuncSetAttribute(function, *setting))
        return function

    return Function(handle, binary.shared_memory)
