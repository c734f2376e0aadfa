"""What the executor asks of a back end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np
from onnx_ir import Graph, Node

if TYPE_CHECKING:
    from graphkiln.runtime.pictures.tracing import Sampling
    from graphkiln.runtime.pool import Pool

Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
"""Runs one segment, from any thread. It leaves its inputs alone, and the caller owns its outputs."""

is_preparing = ContextVar("is_preparing", default=False)


@contextmanager
def preparing() -> Iterator[None]:
    """Within this, a call with a new shape waits for that shape's own kernels, even if its engine is in service."""
    token = is_preparing.set(True)
    try:
        yield
    finally:
        is_preparing.reset(token)


class Accelerator(Protocol):
    name: str

    def objection(self, node: Node) -> str | None:
        """Why `node` cannot run here, as a clause that a user can read."""

    def runner(self, graph: Graph) -> Runner: ...


@runtime_checkable
class TakesPictures(Protocol):
    """An accelerator whose runners take `Pictures` in the place of a batch."""

    def accept_pictures(self, sampling: "Sampling") -> "Pool":
        """Get ready for those of this kind. Returns the memory to decode them into."""
