"""Recognise dropout, as each version of TensorFlow has spelled it."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import Node, Ref
from graphkiln.tfgraph.tracing import COPY_OPS, SWITCH_OPS, behind, operands

_UNIFORM_OPS = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
_ARITHMETIC: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("Add", "AddV2"), operator.add),
    **dict.fromkeys(("Div", "RealDiv"), operator.truediv),
    **dict.fromkeys(("Inv", "Reciprocal"), partial(operator.truediv, 1)),
    "Mul": operator.mul,
    "Sub": operator.sub,
}
_PROBE = 0.375  # stands for a rate that is known only at run time
_MAX_DEPTH = 5


@dataclass(frozen=True)
class Dropout:
    operand: Ref
    unknowns: set[Ref]
    """The tensors, other than constants, that its rate comes from."""


def as_dropout(graph: FlatGraph, node: Node) -> Dropout | None:
    """A random mask, on a tensor that is scaled up by just as much as the mask takes away. Other masks are sampling."""
    if node.op == "Mul" and len(node.inputs) == 2:
        scaled, mask = node.inputs
    elif node.op in ("Select", "SelectV2") and len(node.inputs) == 3:
        mask, scaled, _ = node.inputs
    else:
        return None
    unknowns: set[Ref] = set()
    kept = _share_kept(graph, mask, unknowns)
    if kept is None or not (pair := operands(graph, scaled, "Mul", "Div", "RealDiv")):
        return None
    scale = _number(graph, pair[1], unknowns)
    restores = scale * kept if behind(graph, scaled)[1].op == "Mul" else kept / (scale or math.nan)
    if not math.isclose(restores, 1, rel_tol=1e-2) or (len(node.inputs) == 3 and not _is_zero(graph, node.inputs[2])):
        return None
    return Dropout(pair[0], unknowns)


def _share_kept(graph: FlatGraph, mask: Ref, unknowns: set[Ref]) -> float | None:
    mask, node = behind(graph, mask, COPY_OPS | {"BroadcastTo", "Cast"})
    if node.op == "Floor" and node.inputs:
        pair = operands(graph, node.inputs[0], "Add", "AddV2")
        for keep, noise in (pair, pair[::-1]) if pair else ():
            if _is_uniform(graph, noise):
                return _number(graph, keep, unknowns)
    elif (pair := operands(graph, mask, "GreaterEqual")) and _is_uniform(graph, pair[0]):
        return 1 - _number(graph, pair[1], unknowns)
    return None


def _is_uniform(graph: FlatGraph, ref: Ref) -> bool:
    """Between 0 and 1. Most versions write that as `noise * (1 - 0) + 0`."""
    for ops, neutral in ((("Add", "AddV2"), 0), (("Mul",), 1)):
        if (pair := operands(graph, ref, *ops)) and _number(graph, pair[1], set()) == neutral:
            ref = pair[0]
    return behind(graph, ref)[1].op in _UNIFORM_OPS


def _is_zero(graph: FlatGraph, ref: Ref) -> bool:
    return behind(graph, ref)[1].op == "ZerosLike" or _number(graph, ref, set()) == 0


def _number(graph: FlatGraph, ref: Ref, unknowns: set[Ref], depth: int = 0) -> float:
    ref, node = behind(graph, ref, COPY_OPS | SWITCH_OPS | {"Cast"})
    value = node.attrs.get("value")
    if node.op == "Const" and isinstance(value, np.ndarray):
        return float(value.flat[0]) if value.size == 1 and value.dtype.kind in "fiuV" else math.nan
    if node.op not in _ARITHMETIC:
        unknowns.add(ref)
        return _PROBE
    if depth == _MAX_DEPTH or len(node.inputs) > 2:
        return math.nan
    try:
        return _ARITHMETIC[node.op](*(_number(graph, each, unknowns, depth + 1) for each in node.inputs))
    except (TypeError, ZeroDivisionError):
        return math.nan
