"""Non-maximum suppression in fixed shapes.

`ops.suppression` lists the survivors, of which there may be any number, and then pads them. Where the padded length
is a constant, an accelerator can fill that many places directly. It supplies the choosing; the rest is written here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.replay import Visitor
from graphkiln.ir.values import constant_of, dtype_of, made_by, operands, origin, shape_of

NMS = "NonMaxSuppression"

Picker = Callable[[Builder, Value, Value, Sequence[Value], int], Value]
"""Takes boxes [pictures, 1 or classes, count, 4], scores [pictures, classes, count], ONNX's three limits and a total.

Gives the place of each picture's best survivors among its classes and boxes, and then -1, as int64 [pictures, total].
Of equal scores, the one in the earlier place is the better.
"""


class _Result(Enum):
    BOXES = auto()
    SCORES = auto()
    CLASSES = auto()
    INDICES = auto()
    COUNTS = auto()


@dataclass
class Suppression:
    """The nodes of one TensorFlow op, from ONNX's suppression to the padded results."""

    nodes: set[Node] = field(default_factory=set)
    ends: dict[Node, _Result] = field(default_factory=dict)
    total: int = 0
    lists: int = 1
    """How many of ONNX's pictures make a real one: 1, or the number of classes if each has boxes of its own."""

    def results(self, op: Builder, pick: Picker, boxes: Value, scores: Value, *limits: Value) -> dict[Node, Value]:
        count = op.Shape(scores, start=2)
        classes = op.Mul(op.Shape(scores, start=1, end=2), self.lists)
        scores = op.reshape(scores, op.Concat([-1], classes, count, axis=0))
        boxes = op.reshape(boxes, op.Concat([-1, self.lists], count, [4], axis=0))
        picks = pick(op, boxes, scores, limits, self.total)
        is_real, places = op.GreaterOrEqual(picks, 0), op.Max(picks, 0)
        rows = op.Mod(op.Unsqueeze(places, [2]), op.Mul(count, self.lists))
        corners = op.GatherElements(op.Reshape(boxes, [0, -1, 4]), op.Mul(rows, np.ones(4, np.int64)), axis=1)
        if any(node.op_type == "Clip" for node in self.nodes):
            corners = op.Clip(corners, 0, 1)
        found = {
            _Result.BOXES: op.Where(op.Unsqueeze(is_real, [2]), corners, 0),
            _Result.SCORES: op.Where(is_real, op.GatherElements(op.Reshape(scores, [0, -1]), places, axis=1), 0),
            _Result.CLASSES: op.Div(places, count),
            _Result.INDICES: places,
            _Result.COUNTS: op.ReduceSum(op.cast(is_real, np.int64), [1], keepdims=0),
        }
        if not any(node.op_type == "ScatterElements" for node in self.nodes):  # the plain op takes one picture
            found = {kind: op.Squeeze(value, [0]) for kind, value in found.items()}
        return {end: op.cast(found[kind], dtype_of(end.outputs[0])) for end, kind in self.ends.items()}


def suppression_from(start: Node) -> Suppression | None:
    """None unless all that the op gives is padded to a constant length."""
    found, pending = Suppression(), [start]
    while pending:
        if (node := pending.pop()) in found.nodes:
            continue
        if origin(node) != origin(start) or node.outputs[0].is_graph_output():
            return None
        found.nodes.add(node)
        if kind := _result_of(node):
            found.ends[node] = kind
        else:
            pending += (reader for value in node.outputs for reader in value.consumers())
    totals = {_total_at(end, start) for end in found.ends}
    lists = next((_number(node.inputs[1]) for node in found.nodes if node.op_type == "Div"), 1)
    if len(totals) != 1 or not (total := totals.pop()) or not lists:
        return None
    found.total, found.lists = total, lists
    return found


def suppressions_in(graph: Graph) -> dict[Node, Suppression]:
    """By ONNX's node."""
    return {node: found for node in graph if node.op_type == NMS and (found := suppression_from(node))}


def in_fixed_shapes(graph: Graph, pick: Picker, visit: Visitor) -> Visitor:
    """For a pass that copies `graph`. The nodes that the results no longer need are left to be removed as unused."""
    suppressions, results = suppressions_in(graph), dict[Node, Value]()

    def visit_or_replace(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        if node in suppressions:
            results.update(suppressions[node].results(op, pick, *filter(None, inputs)))
        return [results[node]] if node in results else visit(op, node, inputs)

    return visit_or_replace


def _result_of(node: Node) -> _Result | None:
    first, *others = operands(node)
    if node.op_type == "Gather" and made_by(others[0], "Where") and (with_blank := made_by(first, "Concat")):
        in_order = made_by(with_blank.inputs[0], "Gather")
        if in_order and made_by(in_order.inputs[0], "Cast"):
            return _Result.CLASSES
        return _Result.BOXES if len(shape_of(first) or ()) == 2 else _Result.SCORES
    if node.op_type == "Pad":
        return _Result.INDICES if dtype_of(first) == np.int32 else _Result.SCORES
    is_count = node.op_type == "Min" or (node.op_type == "Reshape" and shape_of(node.outputs[0]) == ())
    return _Result.COUNTS if is_count else None


def _total_at(end: Node, start: Node) -> int | None:
    if end.op_type == "Gather":
        shape = shape_of(end.outputs[0]) or (None, None)
        return shape[1] if isinstance(shape[1], int) else None
    return _number(end.inputs[1] if end.op_type == "Min" else start.inputs[2])


def _number(value: Value | None) -> int | None:
    """If it is a positive constant."""
    array = constant_of(value)
    return array.item() if array is not None and array.item() > 0 else None
