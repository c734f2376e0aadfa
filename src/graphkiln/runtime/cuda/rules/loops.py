"""Write a loop out round by round, so that it is part of one CUDA graph.

Rounds differ only in addresses, so they share their compiled kernels. What a round does to its own row of a sequence,
such as an RNN's input projection, is done to the whole sequence at once.
"""

from collections.abc import Sequence

from onnx_ir import Node, Value

from graphkiln.ir import Builder, groups
from graphkiln.ir.bodies import bodies, carried_count
from graphkiln.ir.counting import fixed_rounds
from graphkiln.ir.replay import Visitor, replay
from graphkiln.ir.values import attributes, constant_of, is_float, made_by, operands, shape_of
from graphkiln.runtime.cuda.geometry import fixed_shape


def unrolled(op: Builder, loop: Node, inputs: Sequence[Value], visit: Visitor) -> list[Value]:
    body, count, rounds = bodies(loop)["body"], carried_count(loop), fixed_rounds(loop)
    assert rounds
    carried, captured = list(inputs[1 : 1 + count]), inputs[1 + count :]
    sequences = _Sequences({value for value in captured if (shape_of(value) or ())[:1] == (rounds,)}, visit)
    copies: dict[Value, Value] = {}  # kept between rounds, which then share their constants
    rows = []
    for _ in range(rounds):
        copies.update(zip(body.inputs, (*carried, *captured), strict=True))
        replay(op, body, copies, sequences.visit)
        results = [copies[value] for value in body.outputs[1:]]
        carried = results[:count]
        rows.append([op.Unsqueeze(each, [0]) for each in results[count:]])
    return [*carried, *(op.Concat(*column, axis=0) for column in zip(*rows, strict=True))]


class _Sequences:
    """Tensors with a row for each round. Every round asks for the same node on one, and the builder writes it once."""

    def __init__(self, captured: set[Value], otherwise: Visitor) -> None:
        self._known, self._otherwise = captured, otherwise

    def visit(self, op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        varying = [value for value in inputs if value and constant_of(value) is None]
        if len(varying) == 1 and is_float(row := varying[0]) and _is_done_by_row(node, inputs, row):
            if result := self._at_once(op, node, inputs, row):
                return [result]
            if node.op_type == "MatMul" and (result := self._in_two_parts(op, node, *filter(None, inputs))):
                return [result]
        return self._otherwise(op, node, inputs)

    def _at_once(self, op: Builder, node: Node, inputs: Sequence[Value | None], row: Value) -> Value | None:
        if not (pick := made_by(row, "Gather")) or attributes(pick).get("axis", 0):
            return None
        sequence, index = operands(pick)
        if sequence not in self._known or constant_of(index) is None or fixed_shape(index):
            return None
        [whole] = op.emit(node.op_type, [sequence if each is row else each for each in inputs], attributes(node))
        self._known.add(whole)
        return op.Gather(whole, index)

    def _in_two_parts(self, op: Builder, node: Node, joined: Value, weights: Value) -> Value | None:
        """TensorFlow 1's cells join the input and the state, and have one matrix for both."""
        concat = made_by(joined, "Concat")
        if (
            not concat
            or len(concat.inputs) != 2
            or attributes(concat)["axis"] not in (-1, len(fixed_shape(joined)) - 1)
        ):
            return None
        row, state = operands(concat)
        upper, lower = op.emit("Split", [weights, [fixed_shape(each)[-1] for each in (row, state)]], outputs=2)
        projected = self._at_once(op, node, [row, upper], row)
        return projected and op.Add(op.MatMul(state, lower), projected)


def _is_done_by_row(node: Node, inputs: Sequence[Value | None], row: Value) -> bool:
    ranks = [len(fixed_shape(value)) for value in inputs if value]
    if node.op_type == "MatMul":
        return inputs[0] is row and ranks[1] == 2
    return node.op_type in groups.ELEMENTWISE - {"Identity"} and max(ranks) == len(fixed_shape(row))
