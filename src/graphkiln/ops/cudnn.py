"""cuDNN's recurrent networks, which TensorFlow itself runs on GPUs only.

Their parameters are one vector. It holds, for each layer and direction, the gates' matrices for the input and then
those for the state; after all the matrices come the biases, in the same order.
"""

import math
from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import assume_rank, dtype_of, static_shape
from graphkiln.ops.guards import guarded
from graphkiln.ops.operands import part
from graphkiln.ops.registry import Op, lowers

Cell = Literal["rnn_relu", "rnn_tanh", "lstm", "gru"]
Direction = Literal["unidirectional", "bidirectional"]
InputMode = Literal["linear_input", "auto_select"]

# cuDNN's gates, in the order in which ONNX has them.
_GATES = {"rnn_relu": [0], "rnn_tanh": [0], "lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}
_OP_TYPES = {"rnn_relu": "RNN", "rnn_tanh": "RNN", "lstm": "LSTM", "gru": "GRU"}


@lowers("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
def recurrent_network(
    op: Op,
    x: Value,
    hidden: Value,
    cell: Value,
    params: Value,
    lengths: Value | None = None,
    *,
    rnn_mode: Cell = "lstm",
    input_mode: InputMode = "linear_input",
    direction: Direction = "unidirectional",
    dropout: float = 0.0,
    seed: int = 0,
    seed2: int = 0,
    num_proj: Literal[0] = 0,
    is_training: bool = True,
    time_major: bool = True,
) -> tuple[Value, ...]:
    dtype, ways = dtype_of(x), 1 + (direction == "bidirectional")
    width, (*leading, units) = assume_rank(x, 3)[2], assume_rank(hidden, 3)
    stacked = leading[not time_major]
    if not (isinstance(width, int) and isinstance(units, int) and isinstance(stacked, int)):
        raise UnsupportedError("its numbers of inputs, units and layers must be fixed")
    if dtype == np.float64 or (input_mode == "auto_select" and width == units):
        raise UnsupportedError("float64, and a first layer with no matrix for its input, are not supported")
    if (dropout and is_training and stacked > ways) or (stacked > 1 and not time_major):
        raise UnsupportedError("with several layers or directions, it must be time-major and drop nothing out")
    if lengths is not None:
        lengths = guarded(op, lengths, op.Greater(lengths, 0), Fault.NOT_POSITIVE)

    def in_order(value: Value) -> Value:
        return value if time_major else op.Transpose(value, perm=[1, 0, 2])

    x, *states = (in_order(op.cast(each, np.float32)) for each in (x, hidden, cell)[: 2 + (rnn_mode == "lstm")])
    attrs: dict[str, object] = {"hidden_size": units, "direction": "forward" if ways == 1 else direction}
    if rnn_mode == "gru":
        attrs["linear_before_reset"] = 1
    elif rnn_mode == "rnn_relu":
        attrs["activations"] = ["Relu"] * ways
    finals = []
    for index, weights in enumerate(_layers(op, params, _GATES[rnn_mode], stacked // ways, ways, width, units)):
        initial = [part(op, state, index * ways, (index + 1) * ways) for state in states]
        x, *last = op.emit(_OP_TYPES[rnn_mode], [x, *weights, lengths, *initial], attrs, outputs=1 + len(states))
        x = op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, ways * units])
        finals.append(last)
    results = [x, *(op.Concat(*column, axis=0) for column in zip(*finals, strict=True))]
    unused = [op.constant(0, dtype)] * (3 - len(results)) + [op.constant([], dtype), op.constant([], np.int8)]
    return *(op.cast(in_order(each), dtype) for each in results), *unused


def _layers(
    op: Op, params: Value, gates: list[int], layers: int, ways: int, width: int, units: int
) -> list[list[Value]]:
    """Each layer's matrices for the input, those for the state, and biases, as ONNX takes them."""
    widths = [width, *[ways * units] * (layers - 1)]
    shapes = [[len(gates), units, each] for inputs in widths for each in [inputs, units] * ways]
    shapes += [[ways, 2, len(gates), units]] * layers
    sizes = [math.prod(shape) for shape in shapes]
    if static_shape(params) not in (None, (sum(sizes),)):
        raise ModelError(f"it needs {sum(sizes)} parameters for {layers} layers of {units} units")
    flat = op.emit("Split", [op.cast(params, np.float32), sizes], outputs=len(sizes))
    pieces = [op.reshape(piece, shape) for piece, shape in zip(flat, shapes, strict=True)]
    order = np.array(gates)
    matrices = [op.reshape(op.Gather(each, order), [1, len(gates) * units, -1]) for each in pieces[:-layers]]
    return [
        [
            *(op.Concat(*matrices[2 * ways * layer + kind :: 2][:ways], axis=0) for kind in range(2)),
            op.reshape(op.Gather(biases, order, axis=2), [ways, -1]),
        ]
        for layer, biases in enumerate(pieces[-layers:])
    ]


@lowers("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2")
def pack_parameters(
    op: Op,
    layers: Value,
    units: Value,
    width: Value,
    *matrices_then_biases: Value,
    rnn_mode: Cell = "lstm",
    input_mode: InputMode = "linear_input",
    direction: Direction = "unidirectional",
    dropout: float = 0.0,
    seed: int = 0,
    seed2: int = 0,
    num_proj: Literal[0] = 0,
) -> Value:
    return op.Concat(*(op.reshape(each, [-1]) for each in matrices_then_biases), axis=0)
