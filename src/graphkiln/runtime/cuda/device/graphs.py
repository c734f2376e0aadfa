"""Build a CUDA graph node by node, with just the edges that the data needs. Branches then run side by side."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver as cu

from graphkiln.runtime.cuda.device.compiler import Kernel
from graphkiln.runtime.cuda.device.driver import checked
from graphkiln.runtime.cuda.device.interface import Placed, Step
from graphkiln.runtime.cuda.kernels.tactic import Launch, LibraryCall, Target

# CUDA 13 gave the first name to the second function.
_add_edges = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)

_LIBRARY_LOCK = threading.Lock()  # PyTorch's settings are global, and it takes one capture at a time


@dataclass(frozen=True)
class Function:
    handle: Callable[[bool], Any]
    """For a small launch or a large one."""
    shared_memory: int


class Graph:
    def __init__(
        self, steps: Sequence[Step], functions: Mapping[Kernel, Function], library: "Library", stream: Any
    ) -> None:
        self._stream = stream
        self._held: list[object] = [each.block for step in steps for each in step.arguments if isinstance(each, Placed)]
        graph = checked(cu.cuGraphCreate(0))
        try:
            nodes = [self._add_node(graph, step, functions, library) for step in steps]
            for node, step in zip(nodes, steps, strict=True):
                for earlier in step.after:
                    overlaps = library.target.overlaps and _are_ours(steps[earlier], step)
                    checked(_add_edges(graph, [nodes[earlier]], [node], [_edge(overlaps)], 1))
            self._executable = checked(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)
        weakref.finalize(self, cu.cuGraphExecDestroy, self._executable).atexit = False

    def __call__(self) -> None:
        checked(cu.cuGraphLaunch(self._executable, self._stream))

    def _add_node(self, graph: Any, step: Step, functions: Mapping[Kernel, Function], library: "Library") -> Any:
        if isinstance(step.call, LibraryCall):
            self._held.append(captured := library.capture(step.call, step.arguments))
            return checked(cu.cuGraphAddChildGraphNode(graph, None, 0, cu.CUgraph(captured.raw_cuda_graph())))
        # The language adds two parameters, for scratch memory that our kernels do not use.
        values = np.array([each if isinstance(each, int) else each.address for each in (*step.arguments, 0, 0)])
        pointers = values.ctypes.data + values.itemsize * np.arange(len(values))
        function, launch = functions[step.call.kernel], cu.CUDA_KERNEL_NODE_PARAMS()
        launch.func, launch.sharedMemBytes = function.handle(step.call.is_small), function.shared_memory
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = *step.call.grid, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = 32 * step.call.kernel.warps, 1, 1
        launch.kernelParams = pointers.ctypes.data
        return checked(cu.cuGraphAddKernelNode(graph, None, 0, launch))


class Library:
    """Captures PyTorch's calls. They share their workspace, so no two of them may run at once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._stream = torch.cuda.ExternalStream(
            int(checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        )
        self._captures: weakref.WeakSet[Any] = weakref.WeakSet()

    def capture(self, call: LibraryCall, arguments: Sequence[Placed | int]) -> Any:
        tensors = [each.tensor() for each in arguments if isinstance(each, Placed)]
        matmul = torch.backends.cuda.matmul
        with _LIBRARY_LOCK, torch.cuda.stream(self._stream):
            allowed, matmul.allow_tf32 = matmul.allow_tf32, self.target.tf32
            try:
                # A first call chooses an algorithm, which a capture would forbid. It must not touch live memory.
                call.function(
                    *(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in tensors)
                )
                self._stream.synchronize()
                sibling, graph = next(iter(self._captures), None), torch.cuda.CUDAGraph(keep_graph=True)
                graph.capture_begin(pool=sibling and sibling.pool(), capture_error_mode="thread_local")
                try:
                    call.function(*tensors)
                finally:
                    graph.capture_end()
            finally:
                matmul.allow_tf32 = allowed
            self._captures.add(graph)
        return graph


def _are_ours(*steps: Step) -> bool:
    return all(isinstance(step.call, Launch) for step in steps)


def _edge(overlaps: bool) -> Any:
    """Across an edge that overlaps, the later kernel starts early, and itself waits before it reads its operands."""
    edge = cu.CUgraphEdgeData()
    if overlaps:
        edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    return edge
