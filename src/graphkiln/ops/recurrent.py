"""TensorFlow's fused LSTM and GRU cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from graphkiln.ir import control
from graphkiln.ir.values import assume_rank
from graphkiln.ops.extents import shaped
from graphkiln.ops.operands import part, scalar, size_along, vector
from graphkiln.ops.registry import Op, lowers


@dataclass(frozen=True)
class _Lstm:
    gate_order: str
    forget_bias: float
    clip: float
    peepholes: Sequence[Value]
    """For the input, forget and output gates, if there are any."""

    def step(self, op: Op, sums: Value, cell: Value) -> list[Value]:
        """The input gate, cell, forget gate, output gate, cell input, cell output and hidden state."""
        gates = dict(
            zip(self.gate_order, op.emit("Split", [sums], {"axis": 1, "num_outputs": 4}, outputs=4), strict=True)
        )
        peepholes = dict(zip("ifo", self.peepholes, strict=False))

        def gate(name: str, cell: Value, bias: float = 0) -> Value:
            total = op.Add(gates[name], bias) if bias else gates[name]
            return op.Sigmoid(op.Add(total, op.Mul(cell, peepholes[name])) if peepholes else total)

        admit, keep, fresh = gate("i", cell), gate("f", cell, self.forget_bias), op.Tanh(gates["c"])
        cell = op.Add(op.Mul(admit, fresh), op.Mul(keep, cell))
        if self.clip > 0:
            cell = op.Clip(cell, -self.clip, self.clip)
        show, squashed = gate("o", cell), op.Tanh(cell)
        return [admit, cell, keep, show, fresh, squashed, op.Mul(show, squashed)]

    def run(self, op: Op, inputs: Sequence[Value]) -> list[Value]:
        """`step` at each time, with zeros from `steps` on."""
        steps, x, cell, hidden, weights, *_, bias = inputs
        shape = [assume_rank(x, 3)[0], *assume_rank(cell, 2)]
        assume_rank(hidden, 2)
        width, steps = size_along(op, x, 2), scalar(op, steps)
        projected = op.Add(op.MatMul(x, part(op, weights, 0, width)), bias)
        recurrent = part(op, weights, width)

        def once(inner: Op, state: Sequence[Value]) -> tuple[Value, Sequence[Value], Sequence[Value]]:
            time, cell, hidden = state
            results = self.step(inner, inner.Add(inner.Gather(projected, time), inner.MatMul(hidden, recurrent)), cell)
            time = inner.Add(time, 1)
            return inner.Less(time, steps), [time, results[1], results[6]], results

        body = control.loop_body(op, [op.constant(0, np.int64), cell, hidden], once)
        filled, rest = vector(op, op.reshape(steps, [1]), op.Shape(cell)), op.Sub(size_along(op, x, 0), steps)
        stacks = control.loop(op, op.Greater(steps, 0), body)[1]
        return [shaped(op.Pad(op.reshape(each, filled), vector(op, [0] * 3, rest, 0, 0)), shape) for each in stacks]


@lowers("LSTMBlockCell")
def lstm_cell(
    op: Op,
    x: Value,
    cell: Value,
    hidden: Value,
    weights: Value,
    *peepholes_then_bias: Value,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> list[Value]:
    *peepholes, bias = peepholes_then_bias
    lstm = _Lstm("icfo", forget_bias, cell_clip, peepholes if use_peephole else ())
    return lstm.step(op, _dense(op, x, hidden, weights, bias), cell)


@lowers("BlockLSTM")
def lstm_sequence(
    op: Op, *inputs: Value, forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False
) -> list[Value]:
    return _Lstm("icfo", forget_bias, cell_clip, inputs[5:8] if use_peephole else ()).run(op, inputs)


@lowers("BlockLSTMV2")
def lstm_sequence_v2(op: Op, *inputs: Value, cell_clip: float = 0.0, use_peephole: bool = False) -> list[Value]:
    return _Lstm("ifco", 0, cell_clip, inputs[5:8] if use_peephole else ()).run(op, inputs)


@lowers("GRUBlockCell")
def gru_cell(
    op: Op, x: Value, hidden: Value, gate_weights: Value, weights: Value, gate_bias: Value, bias: Value
) -> list[Value]:
    gates = op.Sigmoid(_dense(op, x, hidden, gate_weights, gate_bias))
    reset, update = op.emit("Split", [gates], {"axis": 1, "num_outputs": 2}, outputs=2)
    fresh = op.Tanh(_dense(op, x, op.Mul(hidden, reset), weights, bias))
    return [reset, update, fresh, op.Add(op.Mul(update, op.Sub(hidden, fresh)), fresh)]


def _dense(op: Op, x: Value, hidden: Value, weights: Value, bias: Value) -> Value:
    return op.Add(op.MatMul(op.Concat(x, hidden, axis=1), weights), bias)
