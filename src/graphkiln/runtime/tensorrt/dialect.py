"""The ONNX that TensorRT takes: ops that it lacks are written another way, and what it would get wrong is named."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.errors import UnsupportedError, listing
from graphkiln.ir import Builder
from graphkiln.ir.bodies import bodies
from graphkiln.ir.faults import Fault
from graphkiln.ir.replay import copy_as_typed, copy_with_bodies, cut
from graphkiln.ir.values import attributes, constant_of, dtype_of, made_by, operands, origin, shape_of
from graphkiln.runtime.suppression import NMS, in_fixed_shapes, suppressions_in
from graphkiln.runtime.tensorrt.suppression import pick_in_a_loop

LARGEST_TOP_K = 3840
MOST_CANDIDATES = 5000
"""Of the boxes that pass the score threshold, TensorRT's NMS looks at only this many."""

Rule = Callable[..., Value | Sequence[Value] | None]
"""Takes a builder, the node and its inputs. Writes what replaces the node, or returns None to keep it."""

_TURING = "7.5"
_FAULTS = {fault.index for fault in Fault}


def in_dialect(graph: Graph, capability: str | None = None) -> Graph:
    """On Turing cards, TensorRT-RTX has no float32 matrix product, but it has the convolution."""

    def visit(op: Builder, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        if bodies(node):
            return copy_with_bodies(op, node, inputs, partial(in_dialect, capability=capability))
        results: Value | Sequence[Value] | None = None
        if node.op_type == "MatMul" and capability == _TURING:
            results = _as_convolution(op, *filter(None, inputs))
        elif node.op_type in _RULES:
            results = _RULES[node.op_type](op, node, *inputs)
        return [results] if isinstance(results, Value) else results or copy_as_typed(op, node, inputs)

    return cut(graph, graph.inputs, graph.outputs, in_fixed_shapes(graph, pick_in_a_loop, visit))


def caveats(graph: Graph) -> list[str]:
    """Where a plan can differ from the model on data that verification did not see."""
    rewritten = {node for each in suppressions_in(graph).values() for node in each.nodes}
    nodes = [node for node in graph.all_nodes() if node not in rewritten]
    found = {
        "TensorRT does not refuse bad indices or shapes, so check the inputs of": [
            node for node in nodes if is_guard(node) or reads_unchecked(node)
        ],
        f"TensorRT considers only the {MOST_CANDIDATES:,} best boxes that pass the score threshold, in": [
            node for node in nodes if node.op_type == NMS
        ],
        "TensorRT computes float64 as float32, in": [
            node for node in nodes if any(dtype_of(value) == np.float64 for value in node.outputs)
        ],
    }
    return [f"{text} {listing(dict.fromkeys(map(origin, where)), 3)}." for text, where in found.items() if where]


def is_guard(node: Node) -> bool:
    """Whether it picks the index by which `ir.faults` fails a run."""
    return node.op_type == "Where" and any(map(_is_fault, operands(node)[1:]))


def reads_unchecked(node: Node) -> bool:
    """For an index that is out of range, TensorRT gives zeros or garbage."""
    return node.op_type.startswith(("Gather", "Scatter")) and constant_of(operands(node)[1]) is None


def _is_fault(value: Value) -> bool:
    array = constant_of(value)
    return array is not None and array.dtype == np.int64 and array.size == 1 and array.item() in _FAULTS


def _unguarded(op: Builder, node: Node, condition: Value, x: Value, y: Value) -> Value | None:
    """A guard could not fail here, and would keep shapes from being known."""
    kept = y if _is_fault(x) else x
    return kept if is_guard(node) and shape_of(kept) == shape_of(node.outputs[0]) else None


def _only_row(op: Builder, node: Node, x: Value, index: Value) -> Value | None:
    """What is left of a guard."""
    added, known = made_by(x, "Unsqueeze"), constant_of(index)
    if not added or known is None or known.shape or known or attributes(node).get("axis", 0):
        return None
    return operands(added)[0] if np.array_equal(constant_of(added.inputs[1]), [0]) else None  # type: ignore[arg-type]


def _on_truths(op: Builder, node: Node, x: Value, *others: Value | None) -> Value | None:
    if dtype_of(x) != np.bool_:
        return None
    return op.cast(op.emit(node.op_type, [op.cast(x, np.int32), *others], attributes(node))[0], np.bool_)


def _as_convolution(op: Builder, x: Value, weights: Value) -> Value | None:
    """A float32 product with a matrix of weights, which may be in 8 bits."""
    dequantize = made_by(weights, "DequantizeLinear")
    levels, *scaling = operands(dequantize) if dequantize else [weights]
    matrix = constant_of(levels)
    if dtype_of(x) != np.float32 or matrix is None or matrix.ndim != 2:
        return None
    filters = op.constant(matrix.T[..., None, None])
    filters = op.DequantizeLinear(filters, *scaling, axis=0) if dequantize else filters
    result = op.Conv(op.reshape(x, [-1, len(matrix), 1, 1]), filters)
    return op.reshape(result, op.Concat(op.Shape(x, end=-1), [matrix.shape[1]], axis=0))


def _signed(op: Builder, node: Node, *_: Value) -> None:
    if dtype_of(node.outputs[0]) == np.uint8:
        raise UnsupportedError("its 8 bits are unsigned, as for the CPU; build the model with --target cuda")


_RULES: dict[str, Rule] = {
    "Gather": _only_row,
    "QuantizeLinear": _signed,
    "ReduceMax": _on_truths,
    "ReduceMin": _on_truths,
    "Where": _unguarded,
}
