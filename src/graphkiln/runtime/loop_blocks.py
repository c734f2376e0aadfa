"""Take a recurrent loop to the accelerator a block of rounds at a time, so that one program serves every length.

The loop becomes two. Python steps through the outer one, which picks a block's rows of each sequence. The inner one has
a fixed number of rounds, and so is written out. Past the end, it repeats the last round and drops what that gives.
"""

from collections.abc import Collection, Sequence

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder, groups
from graphkiln.ir.bodies import bodies, carried_count, results_of
from graphkiln.ir.control import loop, loop_body
from graphkiln.ir.counting import count_limits, counters
from graphkiln.ir.lineage import downstream, upstream
from graphkiln.ir.replay import copied, copy_as_typed, replay
from graphkiln.ir.values import attributes, constant_of, dtype_of, is_float, operands, set_shape, shape_of
from graphkiln.runtime.unrolling import is_layer_of

ROUNDS = 16
SMALLEST_MATRIX = 2**18  # elements; with less, the trips cost more than the CPU takes

_Round = tuple[Value, Sequence[Value], Sequence[Value]]


def suits_blocks(node: Node) -> bool:
    """Whether the rounds past the end would cost little, and could not fail."""
    parts, body = _Parts(node), bodies(node)["body"]
    products = [each for each in body if each.op_type in groups.HEAVY]
    are_cheap = all(each.op_type == "MatMul" and len(shape_of(each.outputs[0]) or ()) == 2 for each in products)
    recalled = downstream(body, parts.states)
    indices = (operands(each)[1] for each in body if each.op_type.startswith(("Gather", "Div", "Mod")))
    return (
        parts.limits is not None
        and are_cheap
        and any(is_layer_of(each, SMALLEST_MATRIX) and each.outputs[0] in recalled for each in products)
        and all(is_float(index) or index not in recalled for index in indices)
        and all(_is_fixed_but_for_batch(value) for value in parts.exchanged)
    )


def in_blocks(graph: Graph, loops: Collection[Node]) -> Graph:
    def visit(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        if node not in loops:
            return copy_as_typed(op, node, inputs)
        results = _Parts(node).write(op, *filter(None, inputs))
        for old, new in zip(node.outputs, results, strict=True):
            set_shape(new, shape_of(old))
        return results

    return copied(graph, visit)


class _Parts:
    def __init__(self, node: Node) -> None:
        self._body, self._carried = bodies(node)["body"], carried_count(node)
        variables, captured = self._body.inputs[: self._carried], self._body.inputs[self._carried :]
        _, *results = results_of(self._body)
        self._counters, self.limits = counters(node), count_limits(node)
        self.states = {old: new for old, new in zip(variables, results, strict=False) if old not in self._counters}
        """Each with its next value."""
        self._rows = results[self._carried :]
        self._indices = {*self._counters, *(value for value in captured if shape_of(value) == ())}
        """The scalars that do not depend on the states. They are worked out for a whole block at once."""
        self._indexing: list[Node] = []
        self._picks: list[Node] = []
        for each in self._body:
            if each.op_type in groups.ELEMENTWISE - {"Clip"} and all(map(self._is_index, operands(each))):
                self._indexing.append(each)
                self._indices.update(each.outputs)
            elif _picks_a_row(each) and each.inputs[0] in captured and self._is_index(operands(each)[1]):
                self._picks.append(each)
        self._computed_rows = [row for row in self._rows if not self._is_index(row)]
        work = upstream(self._body, [*self.states.values(), *self._computed_rows])
        self._work = [each for each in work if each not in (*self._indexing, *self._picks)]
        given = {*self._body.inputs, *(pick.outputs[0] for pick in self._picks)}
        read = {*(value for each in self._work for value in operands(each)), *results}
        self.exchanged = {*given & read, *self._rows}
        """What goes into and out of a round."""

    def write(self, op: Builder, go: Value, *inputs: Value) -> list[Value]:
        given = dict(zip(self._body.inputs, inputs, strict=True))
        limits = (op.cast(_copy(op, given, limit), np.int64) for limit in self.limits or ())
        count = op.Max(np.int64(1), op.Min(*limits))
        # With the batch first, it can be padded.
        sequences = [_swapped(op, given[operands(pick)[0]]) for pick in self._picks]

        def block(op: Builder, current: Sequence[Value]) -> _Round:
            done, *states = current
            times = op.Add(done, np.arange(ROUNDS, dtype=np.int64))
            copies = given | {each: op.cast(op.Min(times, op.Sub(count, 1)), dtype_of(each)) for each in self._counters}
            replay(op, self._indexing, copies)

            def for_each_round(index: Value) -> Value:
                return op.Expand(_copy(op, copies, index), [ROUNDS])

            rows = {value: for_each_round(value) for value in copies if value in self._indices and value not in given}
            rows |= {each: copies[each] for each in self._counters}
            for pick, sequence in zip(self._picks, sequences, strict=True):
                axis = int(len(shape_of(sequence) or ()) > 1)
                rows[pick.outputs[0]] = _swapped(op, op.Gather(sequence, for_each_round(operands(pick)[1]), axis=axis))
            following, stacks = self._write_block(op, given, rows, op.Less(times, count), states)
            found = {row: _swapped(op, stack) for row, stack in zip(self._computed_rows, stacks, strict=True)}
            done = op.Min(op.Add(done, ROUNDS), count)
            return (
                op.Less(done, count),
                [done, *following],
                [found.get(row) or for_each_round(row) for row in self._rows],
            )

        initial = [op.constant(0, np.int64), *(given[state] for state in self.states)]
        (done, *states), stacks = loop(op, go, loop_body(op, initial, block))
        finals = dict(zip(self.states, states, strict=True))
        variables = (finals.get(each) or op.cast(done, dtype_of(each)) for each in self._body.inputs[: self._carried])
        return [*variables, *(_joined(op, stack, done) for stack in stacks)]

    def _write_block(
        self, op: Builder, given: dict[Value, Value], rows: dict[Value, Value], are_real: Value, states: Sequence[Value]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        def once(op: Builder, current: Sequence[Value]) -> _Round:
            place, *states = current
            copies = given | {value: op.Gather(block, place) for value, block in rows.items()}
            copies |= zip(self.states, states, strict=True)
            replay(op, self._work, copies)
            is_real, place = op.Gather(are_real, place), op.Add(place, 1)
            following = (op.Where(is_real, _copy(op, copies, new), copies[old]) for old, new in self.states.items())
            return op.Less(place, ROUNDS), [place, *following], [_copy(op, copies, row) for row in self._computed_rows]

        (_, *finals), stacks = loop(op, op.constant(True), loop_body(op, [op.constant(0, np.int64), *states], once))
        return finals, stacks

    def _is_index(self, value: Value) -> bool:
        return value in self._indices or (constant_of(value) is not None and shape_of(value) == ())


def _picks_a_row(node: Node) -> bool:
    return node.op_type == "Gather" and not attributes(node).get("axis") and shape_of(node.outputs[0]) is not None


def _copy(op: Builder, copies: dict[Value, Value], value: Value) -> Value:
    return copies.get(value) or op.constant(constant_of(value))


def _is_fixed_but_for_batch(value: Value) -> bool:
    shape = shape_of(value)
    return shape is not None and all(isinstance(size, int) for size in shape[1:])


def _swapped(op: Builder, x: Value, axis: int = 0) -> Value:
    """With `axis` and the next one changing places, if there is a next one."""
    order = list(range(len(shape_of(x) or ())))
    order[axis : axis + 2] = order[axis : axis + 2][::-1]
    return op.Transpose(x, perm=order)


def _joined(op: Builder, blocks: Value, count: Value) -> Value:
    blocks = _swapped(op, blocks, 1)
    rows = op.reshape(blocks, op.Concat(op.Mul(op.Shape(blocks, end=1), ROUNDS), op.Shape(blocks, start=2), axis=0))
    return op.Slice(rows, [0], op.Unsqueeze(count, [0]))
