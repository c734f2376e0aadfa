"""What the executor asks of a back end."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from onnx_ir import Graph, Node

Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
"""Runs one segment, from any thread. It leaves its inputs alone, and the caller owns its outputs."""


class Accelerator(Protocol):
    name: str

    def objection(self, node: Node) -> str | None:
        """Why `node` cannot run here, as a clause that a user can read."""

    def runner(self, graph: Graph) -> Runner: ...
