"""Prove that each row of a graph's outputs depends on the same row of its inputs, and on nothing else.

Only then may a batch be padded, split or merged with another. The graph is typed at two batch sizes: an axis
holds the rows if its size follows the batch's. Then every node must be one that is known to keep rows apart.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.errors import ModelError
from graphkiln.ir import Builder, groups
from graphkiln.ir.bodies import bodies, carried_count
from graphkiln.ir.counting import fixed_rounds
from graphkiln.ir.replay import Known, copy_node, replay
from graphkiln.ir.values import (
    attributes,
    constant_of,
    dtype_of,
    new_constant,
    operands,
    optional_operand,
    static_shape,
)
from graphkiln.runtime.placement import geometry_operands
from graphkiln.runtime.suppression import suppressions_in
from graphkiln.signature import Shape

_BATCHES = (5, 7)
_PROBE_SIZE = 64  # for free sizes other than the batch's; the graph is typed, and not run


class _NotProvedError(Exception):
    pass


@dataclass(frozen=True)
class _Rows:
    """Where a tensor holds the rows: in equal blocks, one after the other, along `axis`."""

    axis: int
    shape: tuple[int, ...]


def rows_stay_apart(graph: Graph, row_shapes: Sequence[Sequence[int] | None], others: Sequence[Known]) -> bool:
    """`row_shapes` has the shape of one row of each input, or None for an input that all rows share, as in `others`."""
    try:
        proof = _Proof([_typed_at(batch, graph, row_shapes, others) for batch in _BATCHES])
        proof.check_all(graph)
        return all((rows := proof.rows(v)) and not rows.axis and rows.shape[0] == _BATCHES[0] for v in graph.outputs)
    except (_NotProvedError, ModelError):
        return False


def takes_any_batch(graph: Graph, shapes: Sequence[Shape | None]) -> bool:
    """`rows_stay_apart`, for inputs of these shapes. All rows share one that has no first axis."""
    rows = [[size or _PROBE_SIZE for size in shape[1:]] if shape else None for shape in shapes]
    return rows_stay_apart(graph, rows, shapes)


def _typed_at(
    batch: int, graph: Graph, row_shapes: Sequence[Sequence[int] | None], others: Sequence[Known]
) -> dict[Value, Value]:
    op, copies = Builder(), {}
    for value, row, other in zip(graph.inputs, row_shapes, others, strict=True):
        if row is None and isinstance(other, np.ndarray):
            copies[value] = new_constant(other)
        else:
            copies[value] = op.input(dtype_of(value), other if row is None else (batch, *row))

    def visit(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        """The body of a loop is typed once, for a round of which only the shapes are known."""
        if not (rounds := fixed_rounds(node)):
            return copy_node(op, node, inputs)
        body, count, given = bodies(node)["body"], carried_count(node), list(filter(None, inputs[1:]))
        current = [op.input(dtype_of(value), static_shape(value)) for value in given[:count]]
        copies.update(zip(body.inputs, (*current, *given[count:]), strict=True))
        replay(op, body, copies, visit)
        results = [copies[value] for value in body.outputs[1:]]
        if list(map(_shape, results[:count])) != list(map(_shape, current)):
            raise _NotProvedError
        return [*current, *(op.input(dtype_of(row), (rounds, *_shape(row))) for row in results[count:])]

    replay(op, graph, copies, visit)
    return copies


def _shape(value: Value) -> tuple[int, ...]:
    if (shape := static_shape(value)) is None:
        raise _NotProvedError
    return shape


class _Proof:
    def __init__(self, probes: Sequence[dict[Value, Value]]) -> None:
        self._probes = probes

    def rows(self, value: Value) -> _Rows | None:
        small, large = (_shape(probe[value]) for probe in self._probes)
        if len(small) != len(large):
            raise _NotProvedError
        axes = [axis for axis in range(len(small)) if small[axis] != large[axis]]
        if not axes:
            return None
        if len(axes) > 1 or small[axes[0]] * _BATCHES[1] != large[axes[0]] * _BATCHES[0]:
            raise _NotProvedError
        return _Rows(axes[0], small)

    def constant(self, value: Value | None) -> np.ndarray | None:
        return None if value is None else constant_of(self._probes[0][value])

    def check_all(self, graph: Graph) -> None:
        suppressions = suppressions_in(graph)
        within = {node for each in suppressions.values() for node in each.nodes}
        for node in graph:
            if node in suppressions:
                self._check_suppression(node)
            elif fixed_rounds(node):
                self._check_loop(node)
            elif node not in within:
                self._check(node)

    def _check(self, node: Node) -> None:
        if all(self.constant(value) is not None for value in node.outputs) and not node.outputs[0].is_graph_output():
            return  # it is judged where it is used
        geometry = geometry_operands(node)
        data = [value for value in operands(node) if value not in geometry]
        if not all(map(self._ignores_batch, data)) or node.op_type in groups.RANDOM:
            raise _NotProvedError
        if node.op_type not in _SIZED_BY_OPERAND and not all(map(self._ignores_batch, geometry)):
            raise _NotProvedError
        sources, results = [self.rows(value) for value in data], [self.rows(value) for value in node.outputs]
        if not any(sources) and not any(results) and all(map(self._ignores_batch, geometry)):
            return
        test = None if node.domain else _TESTS.get(node.op_type)
        if not (test and all(result and test(self, node, sources, result) for result in results)):
            raise _NotProvedError

    def _check_loop(self, loop: Node) -> None:
        if not all(map(self._ignores_batch, operands(loop)[: 1 + carried_count(loop)])):
            raise _NotProvedError
        self.check_all(bodies(loop)["body"])

    def _check_suppression(self, node: Node) -> None:
        """It lists the survivors of all pictures together, but gives each picture its own."""
        boxes, scores, *limits = map(self.rows, operands(node))
        is_by_picture = boxes and scores and not boxes.axis and not scores.axis and not any(limits)
        if not is_by_picture or not all(map(self._ignores_batch, operands(node))):
            raise _NotProvedError

    def _ignores_batch(self, value: Value) -> bool:
        """False for a constant, such as `Shape(x)[0]` or a range of it, that tells a row of the others or its place."""
        small, large = (constant_of(probe[value]) for probe in self._probes)
        if small is None or large is None:
            return small is None and large is None
        if small is large or (rows := self.rows(value)) is None:
            return small is large or np.array_equal(small, large)
        first = small.take([0], rows.axis)
        return bool((small == first).all() and (large == first).all())


_Sources = Sequence[_Rows | None]
_Test = Callable[[_Proof, Node, _Sources, _Rows], bool]


def _always(proof: _Proof, node: Node, sources: _Sources, result: _Rows) -> bool:
    """For ops that could mix rows only by losing their axis, or by gaining a second."""
    return True


def _per_picture(proof: _Proof, node: Node, sources: _Sources, result: _Rows) -> bool:
    return _same_place(sources[0], result) and result.axis == 0 and not any(sources[1:])


def _along_another_axis(default: int) -> _Test:
    def test(proof: _Proof, node: Node, sources: _Sources, result: _Rows) -> bool:
        axis = attributes(node).get("axis", default) % len(result.shape)
        return axis != result.axis and all(_same_place(source, result) for source in sources)

    return test


def _reshape(proof: _Proof, node: Node, sources: _Sources, result: _Rows) -> bool:
    source = sources[0]
    return source is not None and math.prod(source.shape[: source.axis]) == math.prod(result.shape[: result.axis])


def _slice(proof: _Proof, node: Node, sources: _Sources, result: _Rows) -> bool:
    steps, axes = proof.constant(optional_operand(node, 4)), proof.constant(optional_operand(node, 3))
    if steps is not None and (axes is None or result.axis in axes[steps < 0] % len(result.shape)):
        return bool((steps > 0).all()) and _same_place(sources[0], result)
    return _same_place(sources[0], result)


def _tile(proof: _Proof, node: Node, sources: _Sources, result: _Rows) -> bool:
    repeats = proof.constant(node.inputs[1])
    if sources[0] is None:
        return repeats is not None and repeats[result.axis] == result.shape[result.axis]
    return _same_place(sources[0], result)


def _gather(proof: _Proof, node: Node, sources: _Sources, result: _Rows) -> bool:
    table = sources[0]
    return table is None or table.axis != attributes(node).get("axis", 0) % len(table.shape)


def _matmul(proof: _Proof, node: Node, sources: _Sources, result: _Rows) -> bool:
    left, right = sources
    summed = (left and left.axis == len(left.shape) - 1) or (right and right.axis == max(len(right.shape) - 2, 0))
    return not summed


def _recurrent(proof: _Proof, node: Node, sources: _Sources, result: _Rows) -> bool:
    return sources[0] is not None and sources[0].axis == 1 and not any(sources[1:4])


def _same_place(source: _Rows | None, result: _Rows) -> bool:
    return source is not None and source.axis == result.axis and source.shape[source.axis] == result.shape[result.axis]


# The batch size may reach these through their geometry, since it then shows in the shape of the result.
_SIZED_BY_OPERAND = {"ConstantOfShape", "Expand", "Reshape", "Resize", "Tile"}

_TESTS: dict[str, _Test] = {
    **dict.fromkeys(groups.ELEMENTWISE | groups.REDUCTIONS, _always),
    **dict.fromkeys(("ArgMax", "ArgMin", "ConstantOfShape", "Expand", "OneHot", "Transpose"), _always),
    **dict.fromkeys(
        groups.CONVOLUTIONS | groups.POOLS | {"DepthToSpace", "LRN", "Resize", "SpaceToDepth"}, _per_picture
    ),
    **dict.fromkeys(("LogSoftmax", "Softmax", "TopK"), _along_another_axis(-1)),
    **dict.fromkeys(("Concat", "Split"), _along_another_axis(0)),
    **dict.fromkeys(groups.RESHAPES, _reshape),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _always),
    **dict.fromkeys(groups.RECURRENT, _recurrent),
    "Gather": _gather,
    "MatMul": _matmul,
    "Pad": lambda proof, node, sources, result: _same_place(sources[0], result),
    "Slice": _slice,
    "Tile": _tile,
}
