"""The TensorRT back end, as the executor and the engine see it."""

import functools
import hashlib
import logging
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from onnx_ir import Graph, Node

from graphkiln.errors import DeviceError
from graphkiln.ir import Model, groups
from graphkiln.ir.replay import rebuild
from graphkiln.ir.standard import write_onnx
from graphkiln.ir.values import constant_of, dtype_of, operands, shape_of, spec_of
from graphkiln.runtime.backend import Runner, is_preparing
from graphkiln.runtime.buckets import bucket_for
from graphkiln.runtime.cpu import CpuRunner
from graphkiln.runtime.devices import TENSORRT
from graphkiln.runtime.rows import rows_stay_apart
from graphkiln.runtime.tensorrt import dialect, library
from graphkiln.runtime.tensorrt.compiler import Profile, compile_plan, has_operator, parsed
from graphkiln.runtime.tensorrt.execution import LoadedPlan
from graphkiln.signature import ShapeRange, Signature, shape_text

_TYPES = "bool bfloat16 float16 float32 float8_e4m3fn int8 int32 int64".split()
_LARGEST_RANK = 8
_SIZED_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_MOST_CHECKED_SHAPES = 1024

log = logging.getLogger(__name__)


class TensorRtBackend:
    name = TENSORRT

    def __init__(self, precision: str) -> None:
        self.uses_tf32 = precision in ("auto", "tf32")
        self.is_in_service = False
        self.plans: dict[str, bytes] = {}
        """By the digest of a segment and a profile: the profile as a line of JSON, and then the plan."""
        self._runners: weakref.WeakSet[SegmentRunner] = weakref.WeakSet()

    def objection(self, node: Node) -> str | None:
        if node.domain:
            return "TensorRT is given no branches or loops"
        values = (*operands(node), *node.outputs)
        odd = [dtype.name for dtype in map(dtype_of, values) if dtype.name not in _TYPES]
        if odd:
            return f"TensorRT does not compute in {odd[0]}"
        if any(shape is None or len(shape) > _LARGEST_RANK for shape in map(shape_of, values)):
            return f"TensorRT needs a known rank of at most {_LARGEST_RANK}"
        if dialect.is_guard(node) or dialect.reads_unchecked(node):
            return "TensorRT would not refuse an index that is out of range"
        if node.op_type in _SIZED_BY_DATA:
            return "the shape of its result depends on the data"
        if node.op_type == "TopK" and ((k := constant_of(node.inputs[1])) is None or k.item() > dialect.LARGEST_TOP_K):
            return f"TensorRT's TopK gives at most {dialect.LARGEST_TOP_K:,} elements"
        if node.op_type in groups.RANDOM or not has_operator(node.op_type):
            return f"TensorRT lacks {node.op_type}"
        return None

    def runner(self, graph: Graph) -> "SegmentRunner":
        self._runners.add(runner := SegmentRunner(graph, self))
        return runner

    def prepare(self, batch: int) -> None:
        """The segments that need no real input to know their shapes."""
        for runner in list(self._runners):
            specs = runner.model.signature.inputs.values()
            if all(spec.shape is not None and None not in spec.shape[1:] and spec.dtype.kind == "f" for spec in specs):
                runner.plan_for([np.zeros([size or batch for size in spec.shape or ()], spec.dtype) for spec in specs])

    def enter_service(self) -> None:
        """From now on, no call waits for a plan to be built."""
        self.is_in_service = True

    def adopt(self, kernels: Mapping[str, bytes]) -> None:
        self.plans.update((key, content) for key, content in kernels.items() if key.startswith(TENSORRT))

    def kernels(self) -> dict[str, bytes]:
        return {key: self.plans[key] for runner in self._runners for key in runner.loaded}

    def profile(self, runner: Runner, arrays: Sequence[np.ndarray]) -> None:
        """A plan is timed as a whole."""


class SegmentRunner:
    """One plan serves every batch up to its largest. Other sizes that differ have plans of their own."""

    def __init__(self, graph: Graph, backend: TensorRtBackend) -> None:
        ends = {"input": graph.inputs, "output": graph.outputs}
        specs = ({f"{role}{index}": spec_of(value) for index, value in enumerate(side)} for role, side in ends.items())
        self.model, self._backend, self._lock = Model(graph, Signature(*specs)), backend, threading.Lock()
        self.loaded: dict[str, tuple[Profile, LoadedPlan]] = {}
        self._has_guards = any(map(dialect.is_guard, graph))
        # A plan has no guards. Those that are in a segment check shapes, so typing it for a shape runs them.
        self._check_shapes = functools.lru_cache(_MOST_CHECKED_SHAPES)(lambda shapes: rebuild(graph, shapes) is None)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not all(array.size for array in arrays):
            return self._on_cpu(arrays)
        if self._has_guards:
            self._check_shapes(tuple(array.shape for array in arrays))
        return self.plan_for(arrays)(arrays)

    def plan_for(self, arrays: Sequence[np.ndarray]) -> Runner:
        given = dict(zip(self.model.signature.inputs, arrays, strict=True))
        if plan := self._loaded_for(given):
            return plan
        with self._lock:
            if plan := self._loaded_for(given) or self._stored_for(given):
                return plan
            if self._backend.is_in_service and not is_preparing.get():
                _warn_once(", ".join(shape_text(array.shape) for array in arrays))
                return self._on_cpu
            return self._built_for(given)

    def _loaded_for(self, given: Mapping[str, np.ndarray]) -> Runner | None:
        return next((plan for profile, plan in list(self.loaded.values()) if profile.admits(given)), None)

    def _stored_for(self, given: Mapping[str, np.ndarray]) -> Runner | None:
        for key, content in list(self._backend.plans.items()):
            if key.startswith(self._digest):
                text, _, plan = content.partition(b"\n")
                with suppress(DeviceError):  # it was built for another card
                    if (profile := Profile.from_json(text)).admits(given):
                        return self._load(key, profile, plan)
        return None

    def _built_for(self, given: Mapping[str, np.ndarray]) -> Runner:
        shapes = {name: ShapeRange(array.shape, array.shape) for name, array in given.items()}
        values = {name: given[name].reshape(-1).tolist() for name in self._deciding_shapes}
        if not values and self._runs_rows_apart(given):
            shapes = {
                name: ShapeRange((1, *x.shape[1:]), (bucket_for(len(x)), *x.shape[1:])) for name, x in given.items()
            }
        profile = Profile(shapes, values)
        plan, text = compile_plan(self.model, profile, tf32=self._backend.uses_tf32), profile.to_json()
        key = f"{self._digest}-{hashlib.sha256(text).hexdigest()[:16]}"
        self._backend.plans[key] = text + b"\n" + plan
        return self._load(key, profile, plan)

    def _runs_rows_apart(self, given: Mapping[str, np.ndarray]) -> bool:
        if not all((spec.shape or ())[:1] == (None,) for spec in self.model.signature.inputs.values()):
            return False
        rows = [array.shape[1:] for array in given.values()]
        return len({len(x) for x in given.values()}) == 1 and rows_stay_apart(
            self.model.graph, rows, [None] * len(rows)
        )

    def _load(self, key: str, profile: Profile, plan: bytes) -> Runner:
        self.loaded[key] = profile, LoadedPlan(plan, self.model.signature)
        return self.loaded[key][1]

    @functools.cached_property
    def _on_cpu(self) -> Runner:
        return CpuRunner(self.model.graph)

    @functools.cached_property
    def _deciding_shapes(self) -> list[str]:
        if all(spec.dtype.kind == "f" for spec in self.model.signature.inputs.values()):
            return []
        with parsed(self.model) as (_, network):
            return [each.name for each in map(network.get_input, range(network.num_inputs)) if each.is_shape_tensor]

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256(f"{library.title()} {self._backend.uses_tf32}".encode())
        with tempfile.TemporaryDirectory() as folder:
            write_onnx(self.model, Path(folder, "model.onnx"))
            for path in sorted(Path(folder).iterdir()):
                with path.open("rb") as stream:
                    digest.update(hashlib.file_digest(stream, "sha256").digest())
        return f"{TENSORRT}-{digest.hexdigest()}"


@functools.lru_cache(_MOST_CHECKED_SHAPES)
def _warn_once(shapes: str) -> None:
    log.warning("No TensorRT plan takes %s, so that runs on the CPU. Build the engine with --shape for it.", shapes)
