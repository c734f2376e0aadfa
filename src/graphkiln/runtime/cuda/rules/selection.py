"""Ops that pick the best of a row, as the two that have kernels. Both rank along the last axis of their first input."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.values import attributes, constant_of, dtype_of, inverse, operands
from graphkiln.rewrite.driver import rule
from graphkiln.runtime.cuda.fusion.fuser import DOMAIN
from graphkiln.runtime.cuda.geometry import fixed_shape

_INDEX = np.dtype(np.int64)


def pick_survivors(op: Builder, boxes: Value, scores: Value, limits: Sequence[Value], total: int) -> Value:
    most, overlap, least = (np.asarray(constant_of(each)).item() for each in limits)
    pictures, _, count = fixed_shape(scores)
    attrs = {"most": min(most, count, total), "total": total, "overlap": overlap, "least": least}
    return op.emit("Survivors", [scores, boxes], attrs, types=[(_INDEX, (pictures, total))], domain=DOMAIN)[0]


@rule("TopK")
def top(op: Builder, node: Node) -> Sequence[Value]:
    x, attrs, shape = operands(node)[0], attributes(node), fixed_shape(node.outputs[0])
    axis = attrs.get("axis", -1) % len(shape)
    order = [*(each for each in range(len(shape)) if each != axis), axis]
    types = [(dtype, tuple(shape[each] for each in order)) for dtype in (dtype_of(x), _INDEX)]
    settings = {"total": shape[axis], "largest": attrs.get("largest", 1)}
    results = op.emit("Best", [op.Transpose(x, perm=order)], settings, types=types, domain=DOMAIN)
    return [op.Transpose(each, perm=inverse(order)) for each in results]


EXPANSIONS = (top,)
