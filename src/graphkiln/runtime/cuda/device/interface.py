"""What the back end asks of a device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from graphkiln.runtime.cuda.device.compiler import Kernel
from graphkiln.runtime.cuda.kernels.plain_ops import torch_type
from graphkiln.runtime.cuda.kernels.tactic import Call, Target
from graphkiln.runtime.cuda.views import View, channels_last

Replay = Callable[[], None]
"""Queues recorded work."""
Copy = tuple[int, np.ndarray]
"""An address on the device, and contiguous memory on the host."""


@dataclass(frozen=True)
class Placed:
    """A view whose buffer starts `start` bytes into a block of memory."""

    view: View
    block: torch.Tensor
    start: int

    @property
    def address(self) -> int:
        return self.block.data_ptr() + self.start + self.view.offset * self.view.dtype.itemsize

    def tensor(self) -> torch.Tensor:
        view, rank = self.view, len(self.view.shape)
        # Libraries tell a layout by all its strides. With an odd one on an axis of size 1, some read it wrongly.
        is_picture = rank > 2 and view.strides[1] == 1 and not view.is_dense()
        strides, inner = list(view.strides), 1
        for axis in reversed(channels_last(rank) if is_picture else range(rank)):
            strides[axis] = strides[axis] if view.shape[axis] > 1 else inner
            inner = max(inner, strides[axis] * view.shape[axis])
        elements = self.block.view(torch_type(view.dtype))
        return elements.as_strided(view.shape, strides, self.start // view.dtype.itemsize + view.offset)


@dataclass(frozen=True)
class Step:
    call: Call
    arguments: Sequence[Placed | int]
    after: Sequence[int]
    """The earlier steps that it waits for."""


class Device(Protocol):
    name: str
    target: Target
    is_busy: bool
    """Whether a call is running, as far as can be told with no lock."""

    def allocate(self, nbytes: int) -> torch.Tensor:
        """A block of bytes, with anything in them."""

    def upload(self, content: np.ndarray) -> torch.Tensor:
        """A block with these bytes."""

    def load(self, kernels: Sequence[Kernel]) -> dict[Kernel, str]:
        """Make kernels ready to launch. Returns those that cannot be, each with the reason."""

    def record(self, steps: Sequence[Step]) -> Replay: ...

    def seconds(self, replay: Replay, repeats: int) -> float:
        """The device's time for one replay."""

    def pinned(self, nbytes: int) -> np.ndarray:
        """Host memory that is copied at the bus's speed."""

    def run(self, up: Iterable[Copy], replays: Iterable[Replay], down: Copy) -> None:
        """Do these in order, with no other call's work between them, and wait."""


def rounded_up(nbytes: int) -> int:
    """Buffers and blocks start and end at multiples of this, which suits every element type and library."""
    return -(-max(nbytes, 1) // 256) * 256
