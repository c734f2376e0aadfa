"""Each kernel's time beside its floor: the least that its arithmetic, or its bytes, could take on this GPU."""

import math
from dataclasses import dataclass

from graphkiln.runtime.cuda.fusion import Group, Kind
from graphkiln.runtime.cuda.kernels.matrices import problem_of
from graphkiln.runtime.cuda.kernels.tactic import Target
from graphkiln.runtime.pictures.reading import Pictures

_LAUNCH_SECONDS = 1.5e-6  # for a kernel that does nothing, after another in a graph
# For one multiprocessor in one cycle.
_PLAIN_OPERATIONS = 256
_TENSOR_BYTES = {80: 4096, 90: 8192, 100: 16384}  # operations, times the size of an element
_FEWEST_TENSOR_BYTES = 1024


@dataclass(frozen=True)
class KernelTime:
    node: str
    ops: str
    tactic: str
    ms: float
    """On its own, with its operands in the cache."""
    floor_ms: float
    limit: str
    """What sets the floor: "arithmetic", "memory" or "launch"."""


def sampling_time(pictures: Pictures, seconds: float, target: Target) -> KernelTime:
    written = 4 * math.prod(pictures.shape)
    floors = {"memory": (written + min(written, len(pictures.block))) / target.bytes_per_second}
    return _beside_its_floor(pictures.sampling.name, "crop and resize", "sampler", seconds, floors)


def kernel_time(group: Group, tactic: str, seconds: float, target: Target) -> KernelTime:
    views = set(group.views)
    sizes = [math.prod(view.shape[axis] for axis in view.order if view.strides[axis]) for view in views]
    if any(node.op_type.startswith("Gather") for node in group.nodes):
        sizes = [min(size, group.frame.height * group.frame.width) for size in sizes]
    nbytes = sum(size * view.dtype.itemsize for size, view in zip(sizes, views, strict=True))
    floors = {"memory": nbytes / target.bytes_per_second}
    if group.kind == Kind.PRODUCT:
        problem = problem_of(group, target)
        on_tensor_cores = _TENSOR_BYTES.get(target.capability, _FEWEST_TENSOR_BYTES) / problem.itemsize
        per_cycle = (on_tensor_cores if problem.uses_tensor_cores else _PLAIN_OPERATIONS) * target.processors
        floors["arithmetic"] = problem.operations / per_cycle / target.cycles_per_second
    ops = " ".join(dict.fromkeys(node.op_type for node in group.nodes if node.op_type != "Cast")) or "copy"
    return _beside_its_floor(group.name, ops, tactic, seconds, floors)


def _beside_its_floor(node: str, ops: str, tactic: str, seconds: float, floors: dict[str, float]) -> KernelTime:
    floors = {"launch": _LAUNCH_SECONDS, **floors}
    limit = max(floors, key=floors.__getitem__)
    return KernelTime(node, ops, tactic, seconds * 1000, floors[limit] * 1000, limit)
