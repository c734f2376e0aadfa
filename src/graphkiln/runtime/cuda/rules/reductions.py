"""Ops that reduce, in terms of plain reductions. Fusion puts the parts back into one kernel."""

import functools
import math

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder, groups
from graphkiln.ir.values import attributes, dtype_of, made_by, operands
from graphkiln.rewrite.driver import rule
from graphkiln.runtime.cuda.fusion.fuser import LONGEST_ROW
from graphkiln.runtime.cuda.geometry import Window, fixed_shape, reduced_axes
from graphkiln.runtime.cuda.kernels.types import is_floating, is_narrow_float

_ENOUGH_RESULTS = 4096  # to keep the GPU busy
_LONGEST_ACROSS_AXES = 512


def _wide(op: Builder, x: Value) -> Value:
    return op.cast(x, np.float32) if is_narrow_float(dtype_of(x)) else x


def _like(op: Builder, result: Value, node: Node) -> Value:
    return op.cast(op.reshape(result, list(fixed_shape(node.outputs[0]))), dtype_of(node.outputs[0]))


@rule(*groups.REDUCTIONS)
def reduce_nothing(op: Builder, node: Node) -> Value | None:
    x = operands(node)[0]
    return None if 0 in fixed_shape(x) or reduced_axes(node) else _like(op, x, node)


@rule("ReduceMax", "ReduceMin")
def reduce_stack(op: Builder, node: Node) -> Value | None:
    """Keras joins masks by stacking them, and often stacks one mask on itself."""
    x = operands(node)[0]
    if not (stack := made_by(x, "Concat")) or 0 in fixed_shape(x) or dtype_of(x) != np.bool_:
        return None
    axis = attributes(stack)["axis"] % len(fixed_shape(x))
    if reduced_axes(node) != {axis} or len(stack.inputs) != fixed_shape(x)[axis]:
        return None
    join = op.And if node.op_type == "ReduceMin" else op.Or
    return _like(op, functools.reduce(join, dict.fromkeys(operands(stack))), node)


@rule("ReduceMax", "ReduceMin")
def reduce_flags(op: Builder, node: Node) -> Value | None:
    x, *axes = operands(node)
    if dtype_of(x) != np.bool_:
        return None
    return _like(op, op.emit(node.op_type, [op.cast(x, np.int32), *axes], attributes(node))[0], node)


@rule(*groups.REDUCTIONS)
def reduce_in_two_steps(op: Builder, node: Node) -> Value | None:
    """A long reduction with few results would leave most of the GPU idle."""
    x, axes = operands(node)[0], sorted(reduced_axes(node))
    shape = list(fixed_shape(x))
    length = math.prod(shape[axis] for axis in axes)
    if math.prod(shape) // length >= _ENOUGH_RESULTS or (node.op_type == "ReduceMean" and not is_floating(dtype_of(x))):
        return None
    if len(axes) > 1 and length > _LONGEST_ACROSS_AXES:
        first, second = axes[1:], axes[:1]
    elif length > 4 * LONGEST_ROW:
        parts = next(parts for parts in range(math.isqrt(length), 0, -1) if length % parts == 0)
        if parts == 1:
            return None
        x = op.reshape(x, [*shape[: axes[0]], parts, length // parts, *shape[axes[0] + 1 :]])
        first, second = [axes[0] + 1], axes
    else:
        return None
    partial = op.emit(node.op_type, [_wide(op, x), first])[0]
    return _like(op, op.emit(node.op_type, [partial, second])[0], node)


@rule("LogSoftmax", "Softmax")
def softmax(op: Builder, node: Node) -> Value:
    x, axes = _wide(op, operands(node)[0]), [attributes(node).get("axis", -1)]
    shifted = op.Sub(x, op.ReduceMax(x, axes))
    total = op.ReduceSum(powers := op.Exp(shifted), axes)
    return _like(op, op.Div(powers, total) if node.op_type == "Softmax" else op.Sub(shifted, op.Log(total)), node)


@rule("ArgMax", "ArgMin")
def place_of_extreme(op: Builder, node: Node) -> Value:
    x, attrs, is_largest = _wide(op, operands(node)[0]), attributes(node), node.op_type == "ArgMax"
    shape = fixed_shape(x)
    axis = attrs.get("axis", 0) % len(shape)
    if is_floating(dtype_of(x)):
        x = op.Where(op.IsNaN(x), -np.inf if is_largest else np.inf, x)
    is_best = op.Equal(x, (op.ReduceMax if is_largest else op.ReduceMin)(x, [axis]))
    places = np.arange(shape[axis], dtype=np.int32).reshape(-1, *[1] * (len(shape) - 1 - axis))
    pick, beyond = (op.ReduceMax, -1) if attrs.get("select_last_index") else (op.ReduceMin, shape[axis])
    return _like(op, pick(op.Where(is_best, places, np.int32(beyond)), [axis]), node)


@rule(*groups.POOLS)
def global_pool(op: Builder, node: Node) -> Value | None:
    x, window = operands(node)[0], Window.of(node)
    if window.sizes != fixed_shape(x)[2:] or any(window.before + window.after) or max(window.dilations) > 1:
        return None
    return (op.ReduceMax if node.op_type == "MaxPool" else op.ReduceMean)(x, list(range(2, 2 + len(window.sizes))))


RULES = (reduce_nothing, reduce_stack)
EXPANSIONS = (global_pool, place_of_extreme, softmax, reduce_flags, reduce_in_two_steps)
