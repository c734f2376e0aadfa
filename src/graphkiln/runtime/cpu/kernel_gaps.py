"""Where ONNX Runtime lacks a kernel, or has one that differs from TensorFlow's, write the op another way."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder, sessions
from graphkiln.ir.bodies import bodies
from graphkiln.ir.builder import as_values
from graphkiln.ir.faults import Fault
from graphkiln.ir.inference import TypeAndShape
from graphkiln.ir.replay import copy_as_typed, copy_with_bodies, replay
from graphkiln.ir.values import attributes, constant_of, dtype_of, is_float, set_shape, shape_of
from graphkiln.ops.guards import guarded

Mend = Callable[..., Value | Sequence[Value] | None]
"""Takes a builder, the node and its inputs. Writes what replaces the node, or returns None where that is sound."""

_MENDS: dict[str, Mend] = {}
_HALF_WORD = 2**32


def runnable(graph: Graph) -> Graph:
    """A copy of `graph` that uses only kernels that exist and are right."""
    op = _WithKernels()
    copies = {value: op.input(dtype_of(value), shape_of(value)) for value in graph.inputs}
    replay(op, graph, copies, _mended)
    return op.finish(copies[value] for value in graph.outputs)


class _WithKernels(Builder):
    """Computes in a wider type whatever has no kernel for its own."""

    def emit(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] | None = None,
        *,
        outputs: int = 1,
        types: Sequence[TypeAndShape] | None = None,
        domain: str = "",
    ) -> Sequence[Value]:
        values = inputs if domain else as_values(op_type, inputs)
        count = len(types) if types else outputs
        if not domain and (wide := self.widened(op_type, values, attrs, count, sessions.kernel_types)):
            return wide
        return super().emit(op_type, values, attrs, outputs=outputs, types=types, domain=domain)


def _mended(op: Builder, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
    if bodies(node):
        return copy_with_bodies(op, node, inputs, runnable)
    mend = None if node.domain else _MENDS.get(node.op_type)
    if mend is None or (results := mend(op, node, *inputs)) is None:
        return copy_as_typed(op, node, inputs)
    results = [results] if isinstance(results, Value) else results
    for old, new in zip(node.outputs, results, strict=True):
        if constant_of(new) is None and shape_of(old) is not None:
            set_shape(new, shape_of(old))
    return results


def _mends(*op_types: str) -> Callable[[Mend], Mend]:
    def register(mend: Mend) -> Mend:
        _MENDS.update(dict.fromkeys(op_types, mend))
        return mend

    return register


def _gives_int64(node: Node) -> bool:
    return dtype_of(node.outputs[0]) == np.int64


@_mends("Max", "Min")
def _extreme(op: Builder, node: Node, *inputs: Value) -> Value | None:
    """Its vector code compares the lower halves of two int64 as if they had signs."""
    beats = op.Greater if node.op_type == "Max" else op.Less
    return functools.reduce(lambda a, b: op.Where(beats(a, b), a, b), inputs) if _gives_int64(node) else None


@_mends("Clip")
def _clip(op: Builder, node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Value | None:
    if not _gives_int64(node):
        return None
    x = x if low is None else op.Where(op.Less(x, low), low, x)
    return x if high is None else op.Where(op.Greater(x, high), high, x)


@_mends("Sign")
def _sign(op: Builder, node: Node, x: Value) -> Value | None:
    return op.cast(op.Sign(op.cast(x, np.float32)), np.int64) if _gives_int64(node) else None


@_mends("Div", "Mod")
def _divide(op: Builder, node: Node, x: Value, y: Value) -> Value | None:
    """The lowest integer over -1 kills the process."""
    if dtype_of(x) not in (np.int32, np.int64) or ((known := constant_of(y)) is not None and -1 not in known):
        return None
    risky = op.Equal(y, -1)
    result = op.emit(node.op_type, [x, op.Where(risky, 1, y)], attributes(node))[0]
    return op.Where(risky, op.Neg(result), result)


@_mends("Range")
def _range(op: Builder, node: Node, start: Value, limit: Value, delta: Value) -> Value | None:
    """It counts the steps in floating point."""
    if not _gives_int64(node) or constant_of(start) == 0:
        return None
    return op.Add(op.Range(0, op.Sub(limit, start), delta), start)


@_mends("Sigmoid")
def _sigmoid(op: Builder, node: Node, x: Value) -> Value | None:
    """It is off by up to 1e-7, and gives 0 below -18. That is harmless in a gate, but not in a score or its log."""
    is_gate = all(use.node.op_type in ("Mul", "Sub") for use in node.outputs[0].uses())
    if is_gate and dtype_of(x) != np.float64:
        return None
    wide = x if dtype_of(x) == np.float64 else op.cast(x, np.float32)
    return op.cast(op.Reciprocal(op.Add(op.Exp(op.Neg(wide)), 1)), dtype_of(x))


@_mends("ArgMax", "ArgMin")
def _position(op: Builder, node: Node, x: Value) -> Value:
    """It picks a NaN, which TensorFlow passes over, and ignores a negative axis of an empty tensor."""
    attrs, shape = attributes(node), shape_of(x)
    if shape:
        attrs["axis"] = attrs.get("axis", 0) % len(shape)
    if is_float(x):
        x = op.Where(op.IsNaN(x), -np.inf if node.op_type == "ArgMax" else np.inf, x)
    return op.emit(node.op_type, [x], attrs)[0]


@_mends("TopK")
def _top(op: Builder, node: Node, x: Value, k: Value) -> Sequence[Value] | None:
    """An empty batch kills the process, so it gets a row that is cut off again."""
    attrs, shape = attributes(node), shape_of(x)
    axis = attrs.get("axis", -1)
    if shape and all(isinstance(size, int) and size for size in np.delete(np.array(shape, object), axis)):
        return None
    sizes = op.Shape(x)
    axes = op.Range(0, op.Size(sizes), 1)
    added = op.cast(op.And(op.Equal(sizes, 0), op.Not(op.Equal(axes, op.Gather(axes, np.int64(axis))))), np.int64)
    starts = op.Mul(sizes, 0)
    results = op.emit("TopK", [op.Pad(x, op.Concat(starts, added, axis=0)), k], attrs, outputs=2)
    return [op.Slice(result, starts, op.Sub(op.Shape(result), added), axes) for result in results]


@_mends("AveragePool", "MaxPool")
def _pool(op: Builder, node: Node, x: Value) -> Sequence[Value] | None:
    """With a stride, it pools what there is of an input that is smaller than the window."""
    attrs = attributes(node)
    if "pads" not in attrs or max(attrs.get("strides", [1])) == 1:
        return None
    least = np.subtract(attrs["kernel_shape"], np.reshape(attrs["pads"], (2, -1)).sum(0))
    fits = op.GreaterOrEqual(op.Shape(x, start=2), least)
    if least.max() <= 1 or constant_of(fits) is not None:
        return None
    sizes = guarded(op, op.Shape(x), fits, Fault.WINDOW_TOO_WIDE)
    checked = op.emit("Reshape", [x, sizes], {"allowzero": 1}, types=[(dtype_of(x), shape_of(x))])
    return copy_as_typed(op, node, checked)


class _Reduction:
    """A node's axes and options, for use with other ops and inputs."""

    def __init__(self, op: Builder, node: Node, x: Value, axes: Value | None) -> None:
        self._op, self._attrs, self._axes = op, attributes(node), axes
        if axes is not None:  # it ignores a negative axis of an empty tensor
            self._axes = op.Where(op.Less(axes, 0), op.Add(axes, op.Shape(op.Shape(x))), axes)
        shape, known = shape_of(x), constant_of(self._axes)
        sizes = shape if shape is None or known is None or not known.size else [shape[axis] for axis in known]
        self.may_be_empty = sizes is None or not all(isinstance(size, int) and size for size in sizes)

    def __call__(self, op_type: str, x: Value, **attrs: int) -> Value:
        return self._op.emit(op_type, [x, self._axes], self._attrs | attrs)[0]


@_mends("ReduceSum", "ReduceMean")
def _total(op: Builder, node: Node, x: Value, axes: Value | None = None) -> Value:
    """It adds integers as doubles, and gives 0 for the mean of nothing."""
    reduce, dtype = _Reduction(op, node, x, axes), dtype_of(x)
    if is_float(x):
        result = reduce(node.op_type, x)
        if node.op_type == "ReduceSum" or not reduce.may_be_empty:
            return result
        return op.Where(op.Equal(op.Size(op.cast(x, np.float32) if dtype.itemsize < 4 else x), 0), np.nan, result)
    wide = op.cast(x, np.int64)
    if dtype.itemsize < 8:
        total = reduce("ReduceSum", wide)
    else:
        high = op.Div(wide, _HALF_WORD)
        low = op.Sub(wide, op.Mul(high, _HALF_WORD))
        total = op.Add(op.Mul(reduce("ReduceSum", high), _HALF_WORD), reduce("ReduceSum", low))
    if node.op_type == "ReduceMean":
        count = op.Max(op.Div(op.Size(wide), op.Max(op.Size(total), 1)), 1)
        total = op.Div(*(op.cast(each, dtype if dtype.itemsize == 8 else np.int64) for each in (total, count)))
    return op.cast(total, dtype)


@_mends("ReduceProd")
def _product(op: Builder, node: Node, x: Value, axes: Value | None = None) -> Value:
    """It multiplies integers as doubles too, so lowerings give it none but sizes."""
    return _Reduction(op, node, x, axes)("ReduceProd", x)


@_mends("ReduceMax", "ReduceMin")
def _peak(op: Builder, node: Node, x: Value, axes: Value | None = None) -> Value:
    """It may pass over a NaN, refuses an empty list of truths, and compares int64 as Max does."""
    reduce, dtype, highest = _Reduction(op, node, x, axes), dtype_of(x), node.op_type == "ReduceMax"
    if is_float(x):
        witness = reduce("ReduceL1", x)  # infinities cannot cancel, so only a NaN makes this NaN
        return op.Where(op.IsNaN(witness), witness, reduce(node.op_type, x))
    if dtype == np.bool_:
        return op.cast(reduce(node.op_type, op.cast(x, np.uint8)), dtype)
    if dtype.itemsize < 4 or dtype == np.int32:
        return reduce(node.op_type, x)
    if dtype == np.uint32:
        return op.cast(op.Clip(reduce(node.op_type, op.cast(x, np.float64)), 0, _HALF_WORD - 1), dtype)
    # The upper halves decide, and the lower ones among those that tie.
    bounds = [limit // _HALF_WORD for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max)]
    bits = op.BitwiseAnd(x, _HALF_WORD - 1)
    high, low = op.cast(op.Div(op.Sub(x, bits), _HALF_WORD), np.float64), op.cast(bits, np.float64)
    tied = op.Where(op.Equal(high, reduce(node.op_type, high, keepdims=1)), low, -np.inf if highest else np.inf)
    high, low = op.Clip(reduce(node.op_type, high), *bounds), op.Clip(reduce(node.op_type, tied), 0, _HALF_WORD - 1)
    return op.Add(op.Mul(op.cast(high, dtype), _HALF_WORD), op.cast(low, dtype))
