"""Run a TensorRT plan on NumPy arrays."""

import importlib
import importlib.util
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.errors import DeviceError, InputError, install_command, listing
from graphkiln.runtime.devices import require_gpu
from graphkiln.runtime.tensorrt import library
from graphkiln.signature import Signature, shape_text


def check_card() -> None:
    require_gpu()
    if not importlib.util.find_spec("cuda"):
        raise DeviceError(f"TensorRT needs cuda-bindings to run. Add it with: {install_command('tensorrt')}")


def _cuda(function: str, *arguments: Any) -> Any:
    status, *results = getattr(importlib.import_module("cuda.bindings.runtime"), function)(*arguments)
    if status.value:
        raise DeviceError(f"{function} failed: {status.name}.")
    return results[0] if results else None


class _Memory:
    """A stream, and a block on the device for each tensor. A block grows, and is kept for the next call."""

    def __init__(self) -> None:
        self.stream = _cuda("cudaStreamCreate")
        self.blocks: dict[str, tuple[int, int]] = {}
        self._inferred = importlib.import_module("cuda.bindings.runtime").cudaMemcpyKind.cudaMemcpyDefault
        weakref.finalize(self, _release, self.stream, self.blocks).atexit = False

    def reserve(self, name: str, size: int) -> int:
        """TensorRT wants an address even for an empty tensor."""
        if name in self.blocks and self.blocks[name][1] < size:
            _cuda("cudaFree", self.blocks.pop(name)[0])
        if name not in self.blocks:
            self.blocks[name] = _cuda("cudaMalloc", max(size, 1)), size
        return self.blocks[name][0]

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            _cuda("cudaMemcpyAsync", target, source, size, self._inferred, self.stream)


def _release(stream: Any, blocks: dict[str, tuple[int, int]]) -> None:
    for address, _ in blocks.values():
        _cuda("cudaFree", address)
    _cuda("cudaStreamDestroy", stream)


def _allocator(memory: _Memory, shapes: dict[str, tuple[int, ...]]) -> Any:
    """Some outputs' shapes are known only as the plan runs, so TensorRT asks for the memory of each."""

    def reserve(_: Any, name: str, _old: Any, size: int, *_alignment_and_stream: Any) -> int:
        return memory.reserve(name, size)

    def notify_shape(_: Any, name: str, shape: Any) -> None:
        shapes[name] = tuple(shape)

    methods = {"reallocate_output": reserve, "reallocate_output_async": reserve, "notify_shape": notify_shape}
    return type("Allocator", (library.module().IOutputAllocator,), methods)()


class LoadedPlan:
    """It has one execution context, so calls take turns."""

    def __init__(self, plan: bytes, signature: Signature) -> None:
        check_card()
        trt, self._signature = library.module(), signature
        with library.errors() as errors:
            self._runtime = trt.Runtime(library.logger())
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            self._context = None if self._engine is None else self._engine.create_execution_context()
        if self._context is None:
            raise DeviceError(f"{library.title()} cannot load the plan on this card: {library.reason(errors)}.")
        names = set(map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)))
        if names != {*signature.inputs, *signature.outputs}:
            raise InputError(f"The plan is not of this model: its tensors are {listing(sorted(names))}.")
        self._on_host = {name for name in names if self._engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        self._memory, self._lock = _Memory(), threading.Lock()
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._allocator = _allocator(self._memory, self._shapes)
        for name in signature.outputs.keys() - self._on_host:
            self._context.set_output_allocator(name, self._allocator)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        inputs = {
            name: np.require(x, requirements=("C", "A")) for name, x in zip(self._signature.inputs, arrays, strict=True)
        }
        with self._lock, library.errors() as errors:
            try:
                outputs = self._enqueue(inputs, errors)
            finally:  # until then, the stream may still read the arrays
                _cuda("cudaStreamSynchronize", self._memory.stream)
        return [outputs[name] for name in self._signature.outputs]

    def _enqueue(self, inputs: dict[str, np.ndarray], errors: list[str]) -> dict[str, np.ndarray]:
        context: Any = self._context
        memory, specs = self._memory, self._signature.outputs
        for name, array in inputs.items():
            if not context.set_input_shape(name, array.shape):
                raise InputError(f"The plan was not built for {name!r} of shape {shape_text(array.shape)}.")
            address = array.ctypes.data
            if name not in self._on_host:
                address = memory.reserve(name, array.nbytes)
                memory.copy(address, array.ctypes.data, array.nbytes)
            context.set_tensor_address(name, address)
        outputs = {
            name: np.empty(context.get_tensor_shape(name), specs[name].dtype) for name in specs.keys() & self._on_host
        }
        for name, array in outputs.items():
            context.set_tensor_address(name, array.ctypes.data)
        self._shapes.clear()
        if not context.execute_async_v3(int(memory.stream)):
            raise InputError(f"TensorRT cannot run the plan on these inputs: {library.reason(errors)}.")
        for name in specs.keys() - self._on_host:
            shape = self._shapes[name] if name in self._shapes else tuple(context.get_tensor_shape(name))
            outputs[name] = array = np.empty(shape, specs[name].dtype)
            if array.size:
                memory.copy(array.ctypes.data, memory.blocks[name][0], array.nbytes)
        return outputs
