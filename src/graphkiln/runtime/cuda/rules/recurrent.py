"""ONNX's recurrent ops, step by step. They come from cuDNN's, and have only the forms that `ops.cudnn` writes."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder, groups
from graphkiln.ir.values import attributes
from graphkiln.rewrite.driver import rule
from graphkiln.runtime.cuda.geometry import fixed_shape

Cell = Callable[[Builder, Value, Value, Sequence[Value]], list[Value]]
"""From the input's share of the gates, the hidden state's share and the states, to the next states."""


@rule(*groups.RECURRENT)
def step_by_step(op: Builder, node: Node) -> list[Value]:
    x, weights, recurrent, biases, lengths, *initial = node.inputs
    assert x and weights and recurrent and biases
    steps, cell = fixed_shape(x)[0], _relu if "activations" in attributes(node) else _CELLS[node.op_type]
    if lengths:  # the lookup fails for one that is too long
        lengths = op.Unsqueeze(op.Gather(np.arange(steps + 1, dtype=np.int32), lengths), [1])
    directions = []
    for way in range(fixed_shape(weights)[0]):
        first, second = (op.Transpose(_row(op, each, way), perm=[1, 0]) for each in (weights, recurrent))
        first_bias, second_bias = _parts(op, _row(op, biases, way), 2)
        projected = op.Add(op.MatMul(x, first), first_bias)
        states, rows = [_row(op, each, way) for each in initial if each], {}
        for step in reversed(range(steps)) if way else range(steps):
            following = cell(op, _row(op, projected, step), op.Add(op.MatMul(states[0], second), second_bias), states)
            rows[step] = following[0]
            if lengths:
                goes_on = op.Less(step, lengths)
                rows[step] = op.Where(goes_on, following[0], 0)
                following = [op.Where(goes_on, new, old) for new, old in zip(following, states, strict=True)]
            states = following
        directions.append([_stacked(op, [rows[step] for step in range(steps)], 0), *states])
    outputs, *finals = zip(*directions, strict=True)
    return [_stacked(op, outputs, 1), *(_stacked(op, each, 0) for each in finals)]


def _lstm(op: Builder, given: Value, recalled: Value, states: Sequence[Value]) -> list[Value]:
    admit, show, keep, fresh = _parts(op, op.Add(recalled, given), 4)
    cell = op.Add(op.Mul(op.Sigmoid(keep), states[1]), op.Mul(op.Sigmoid(admit), op.Tanh(fresh)))
    return [op.Mul(op.Sigmoid(show), op.Tanh(cell)), cell]


def _gru(op: Builder, given: Value, recalled: Value, states: Sequence[Value]) -> list[Value]:
    *gates, (old, new) = zip(_parts(op, recalled, 3), _parts(op, given, 3), strict=True)
    update, reset = (op.Sigmoid(op.Add(*pair)) for pair in gates)
    fresh = op.Tanh(op.Add(op.Mul(reset, old), new))
    return [op.Add(op.Mul(update, op.Sub(states[0], fresh)), fresh)]


def _tanh(op: Builder, given: Value, recalled: Value, states: Sequence[Value]) -> list[Value]:
    return [op.Tanh(op.Add(recalled, given))]


def _relu(op: Builder, given: Value, recalled: Value, states: Sequence[Value]) -> list[Value]:
    return [op.Relu(op.Add(recalled, given))]


def _row(op: Builder, x: Value, index: int) -> Value:
    return op.Squeeze(op.Slice(x, [index], [index + 1], [0]), [0])


def _parts(op: Builder, x: Value, count: int) -> Sequence[Value]:
    return op.emit("Split", [x], {"axis": -1, "num_outputs": count}, outputs=count)


def _stacked(op: Builder, values: Sequence[Value], axis: int) -> Value:
    return op.Concat(*(op.Unsqueeze(each, [axis]) for each in values), axis=axis)


_CELLS: dict[str, Cell] = {"GRU": _gru, "LSTM": _lstm, "RNN": _tanh}

EXPANSIONS = (step_by_step,)
