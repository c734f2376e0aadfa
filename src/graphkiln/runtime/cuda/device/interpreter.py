"""Run kernels on the CPU, in the kernel language's interpreter, so that tests need no GPU.

It is hostile on purpose. Fresh memory holds NaNs, and steps run in the least likely order that their dependencies
allow, so a missing dependency or an overlap in the arena gives a wrong answer.
"""

import ctypes
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import torch

from graphkiln.runtime.cuda.device.compiler import Kernel
from graphkiln.runtime.cuda.device.interface import Copy, Placed, Replay, Step, rounded_up
from graphkiln.runtime.cuda.kernels.tactic import LibraryCall, Target

os.environ["TRITON_INTERPRET"] = "1"  # read as the language is imported

import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_LOCK = threading.Lock()  # the interpreter's state is global


class Interpreter:
    name = "interpreter"
    is_busy = False

    def __init__(self, *, own_kernels: bool) -> None:
        self.target = Target(
            "interpreter",
            capability=90,
            processors=4,
            shared_memory=2**17,
            is_interpreted=True,
            own_kernels=own_kernels,
        )
        self._functions: dict[Kernel, Any] = {}

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.full([rounded_up(nbytes)], 255, dtype=torch.uint8)

    def upload(self, content: np.ndarray) -> torch.Tensor:
        block = self.allocate(content.nbytes)
        block.numpy()[: content.nbytes] = content
        return block

    def load(self, kernels: Sequence[Kernel]) -> dict[Kernel, str]:
        self._functions |= {kernel: kernel.define(_NAMES) for kernel in kernels if kernel not in self._functions}
        return {}

    def record(self, steps: Sequence[Step]) -> Replay:
        order: list[int] = []
        while len(order) < len(steps):
            done = set(order)
            order.append(max(i for i, step in enumerate(steps) if i not in done and done.issuperset(step.after)))

        def replay() -> None:
            with np.errstate(all="ignore"):
                for index in order:
                    self._call(steps[index])

        return replay

    def seconds(self, replay: Replay, repeats: int) -> float:
        with _LOCK:
            start = time.perf_counter()
            replay()
            return time.perf_counter() - start

    def pinned(self, nbytes: int) -> np.ndarray:
        return self.allocate(nbytes).numpy()

    def run(self, up: Iterable[Copy], replays: Iterable[Replay], down: Copy) -> None:
        with _LOCK:
            for address, memory in up:
                ctypes.memmove(address, memory.ctypes.data, memory.nbytes)
            for replay in replays:
                replay()
            ctypes.memmove(down[1].ctypes.data, down[0], down[1].nbytes)

    def _call(self, step: Step) -> None:
        if isinstance(step.call, LibraryCall):
            step.call.function(*(each.tensor() for each in step.arguments if isinstance(each, Placed)))
        else:
            self._functions[step.call.kernel][step.call.grid](*map(_argument, step.arguments))


def _argument(argument: Placed | int) -> Any:
    if isinstance(argument, int):
        return argument
    dtype = np.dtype(np.uint8) if argument.view.dtype == np.bool_ else argument.view.dtype
    return replace(argument, view=replace(argument.view, dtype=dtype, shape=(), strides=())).tensor()


def _splat(builder: Any, kind: Any, scalar: Any, splat: Callable[..., Any] = InterpreterBuilder.create_splat) -> Any:
    """The interpreter gives a comparison the type of its operands, and would spread it as that type."""
    return splat(builder, kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == np.bool_ else scalar)


InterpreterBuilder.create_splat = _splat


def _in_numpy(function: Callable[..., np.ndarray], result: Any = None) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        first, *others = tl.broadcast(*operands) if len(operands) > 1 else operands
        data = np.asarray(function(first.handle.data, *(other.handle.data for other in others)))
        kind = result or first.dtype
        shaped = tl.block_type(kind, first.type.shape) if first.type.is_block() else kind
        return tl.tensor(TensorHandle(data if result else data.astype(first.handle.data.dtype), kind), shaped)

    return call


def _narrowing(dtype: Any, largest: float, bits: Any, result: Any) -> Callable[..., Any]:
    return _in_numpy(lambda x: np.clip(x, -largest, largest).astype(dtype).view(bits), result)


_INVERSES = {f"a{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")}
_MATHS = {name: name for name in "cosh expm1 fmod log1p rint sinh tan tanh".split()} | _INVERSES | {"pow": "power"}

# The interpreter has no device library and no assembly, and it rounds to the narrow floats wrongly.
_NAMES = {
    "jit": triton.jit,
    "tl": tl,
    "libdevice": SimpleNamespace(**{name: _in_numpy(getattr(np, same)) for name, same in _MATHS.items()}),
    "quick_tanh": _in_numpy(np.tanh),
    "to_bfloat16": _narrowing(ml_dtypes.bfloat16, math.inf, np.uint16, tl.bfloat16),
    "to_float8": _narrowing(ml_dtypes.float8_e4m3fn, 448, np.uint8, tl.float8e4nv),
    "to_int8": _in_numpy(lambda x: np.clip(np.rint(np.nan_to_num(x)), -128, 127).astype(np.int8), tl.int8),
}
