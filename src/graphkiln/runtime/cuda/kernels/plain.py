"""Any group on PyTorch's own kernels, node by node.

It needs no compiler. So it serves cards that our kernels are not for, and new shapes until their kernels are ready.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir.values import constant_of, dtype_of, operands
from graphkiln.runtime.cuda.fusion import Group
from graphkiln.runtime.cuda.geometry import fixed_shape
from graphkiln.runtime.cuda.kernels.plain_ops import Context, evaluate, torch_type
from graphkiln.runtime.cuda.kernels.tactic import FAULTS, Call, LibraryCall, Tactic, Target
from graphkiln.runtime.cuda.views import View


def plain_tactic(group: Group, target: Target) -> Tactic:
    return Tactic("PyTorch's kernels", functools.partial(_calls, group, target))


def _calls(group: Group, target: Target) -> list[Call]:
    arguments: list[View] = []

    def reader(view: View, like: Value) -> Callable[[Sequence[Any]], Any]:
        """PyTorch has no negative strides, so such an axis is read forwards and then turned."""
        backwards = [axis for axis in view.order if view.strides[axis] < 0]
        index, dtype = len(arguments), dtype_of(like)
        for axis in backwards:
            view = view.sliced(axis, range(view.shape[axis] - 1, -1, -1))
        arguments.append(view)

        def read(tensors: Sequence[Any]) -> Any:
            tensor = (tensors[index].flip(backwards) if backwards else tensors[index]).to(torch_type(dtype))
            return tensor if view.scale is None else tensor * view.scale

        return read

    def whole(value: Value) -> View:
        return View.of_constant(np.asarray(constant_of(value)))

    # Operands that say where to read, such as pads, have no view.
    indexed = {}
    for node, views in group.indexed.items():
        values = [each for index, each in enumerate(operands(node)) if (node.op_type, index) != ("Pad", 1)]
        indexed[node] = list(map(reader, views, values))
    loads = {value: reader(view, value) for value, view in group.loads.items()}
    for node in group.nodes:
        for value in () if node in indexed else operands(node):
            if value not in loads and constant_of(value) is not None and not fixed_shape(value):
                loads[value] = reader(whole(value), value)
    faults = {node: len(arguments) + index for index, node in enumerate(group.checks)}
    arguments += [View(FAULTS, np.dtype(np.int64), (), (), number) for number in group.checks.values()]
    arguments += [view for _, view in group.stores]
    nodes: list[Node] = list(group.nodes)
    stored = [value for value, _ in group.stores]

    def run(*tensors: Any) -> None:
        values = {value: read(tensors) for value, read in loads.items()}
        for node in nodes:
            inputs = [read(tensors) for read in indexed.get(node, ())] or [v and values.get(v) for v in node.inputs]
            context = Context(node, target.tf32, tensors[faults[node]] if node in faults else None)
            results = zip(node.outputs, evaluate(context, inputs), strict=True)
            values |= {value: result.to(torch_type(dtype_of(value))) for value, result in results}
        for value, place in zip(stored, tensors[-len(stored) :], strict=True):
            place.copy_(values[value])

    return [LibraryCall(run, tuple(replace(view, scale=None) for view in arguments))]
