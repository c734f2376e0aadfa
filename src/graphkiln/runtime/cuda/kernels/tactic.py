"""A way to compute a group, as the calls that it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from graphkiln.runtime.cuda.device.compiler import Kernel
from graphkiln.runtime.cuda.views import Buffer, View

# These stand for memory that the schedule provides.
SCRATCH = Buffer(0)
"""A group's own, as large as its tactic says."""
COUNTERS = Buffer(1 << 10)
"""A group's own. Kernels leave them at zero."""
FAULTS = Buffer(0)
"""A number for each of the program's checks, which stays zero unless a kernel meets bad data."""


@dataclass(frozen=True)
class Target:
    """What kernels are written for."""

    name: str
    capability: int
    """As in 90 for 9.0."""
    processors: int
    shared_memory: int
    """The most that one block can have, in bytes."""
    cycles_per_second: float = 1e9
    bytes_per_second: float = 1e12
    tf32: bool = False
    overlaps: bool = False
    """Whether a kernel may start while the one before it is ending (programmatic dependent launch)."""
    is_interpreted: bool = False
    own_kernels: bool = True
    """If not, all work is done by PyTorch's kernels, cuDNN and cuBLAS."""


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, int]
    arguments: tuple[View | int, ...]
    is_small: bool
    """Whether its time is mostly that of starting and ending."""


@dataclass(frozen=True)
class LibraryCall:
    function: Callable[..., Any]
    """Takes PyTorch's tensors, and writes to the last."""
    arguments: tuple[View, ...]


Call = Launch | LibraryCall


@dataclass(frozen=True)
class Tactic:
    name: str
    write: Callable[[], list[Call]]
    scratch: int = 0

    @cached_property
    def calls(self) -> list[Call]:
        """Written on demand: a saved engine needs only the tactic that won."""
        return self.write()

    @property
    def kernels(self) -> list[Kernel]:
        return [call.kernel for call in self.calls if isinstance(call, Launch)]


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(size: int) -> int:
    """The least that is not below `size`."""
    return 1 << (size - 1).bit_length()
