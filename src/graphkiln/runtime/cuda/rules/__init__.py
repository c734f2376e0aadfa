"""Fix a segment's shapes, and rewrite it into the few ops that have kernels."""

import functools
from collections.abc import Sequence

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln import rewrite
from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir import Builder, groups
from graphkiln.ir.bodies import LOOP, bodies
from graphkiln.ir.replay import Known, Visitor, copy_node, rebuild
from graphkiln.ir.values import constant_of, dtype_of, new_constant, operands, shape_of
from graphkiln.rewrite import layout
from graphkiln.rewrite.driver import apply_rules
from graphkiln.runtime.cuda.geometry import fixed_shape, is_depthwise
from graphkiln.runtime.cuda.kernels.tactic import Target
from graphkiln.runtime.cuda.rules import (
    convolutions,
    eight_bits,
    loops,
    movement,
    recurrent,
    reductions,
    selection,
    transformers,
)
from graphkiln.runtime.cuda.rules.siblings import merge_siblings
from graphkiln.runtime.suppression import NMS, in_fixed_shapes

_EXPANSIONS = (
    *convolutions.EXPANSIONS,
    *eight_bits.EXPANSIONS,
    *movement.EXPANSIONS,
    *recurrent.EXPANSIONS,
    *reductions.EXPANSIONS,
    *selection.EXPANSIONS,
)
EXPANDED_OPS = frozenset(op_type for each in _EXPANSIONS for op_type in each.op_types) | {LOOP, NMS, "Range"}


class EmptyTensorError(UnsupportedError):
    """A kernel needs at least one element."""


def specialise(graph: Graph, known: Sequence[Known], target: Target) -> Graph:
    graph = rebuild(graph, known, _fixing_shapes(graph))
    apply_rules(graph, (*rewrite.RULES, *movement.RULES, *reductions.RULES), may_grow=True)
    if any(map(_has_empty_tensor, graph)):
        raise EmptyTensorError
    apply_rules(graph, transformers.RULES)
    apply_rules(graph, [convolutions.join_projections])
    apply_rules(graph, eight_bits.RULES)
    apply_rules(graph, (*_EXPANSIONS, *convolutions.RULES, *reductions.RULES, layout.merge_transposes), may_grow=True)
    apply_rules(graph, [movement.activate_before_moving, movement.narrow_before_repeating])
    merge_siblings(graph)
    if target.tf32:
        _round_weights(graph)
    return graph


def _fixing_shapes(graph: Graph) -> Visitor:
    write = in_fixed_shapes(graph, selection.pick_survivors, copy_node)

    def fold_all_but_copies(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        op.may_grow = node.op_type not in ("ConstantOfShape", "DequantizeLinear", "Expand")
        try:
            if node.op_type == LOOP:
                return loops.unrolled(op, node, list(filter(None, inputs)), _fixing_shapes(bodies(node)["body"]))
            return write(op, node, inputs)
        except ModelError:
            if any(0 in (shape_of(value) or ()) for value in inputs if value):  # ONNX's rules for these are too strict
                raise EmptyTensorError from None
            raise

    return fold_all_but_copies


def _has_empty_tensor(node: Node) -> bool:
    """The shape of a scalar is an empty list, but no kernel reads it."""
    data = operands(node)[:1] if node.op_type == "Reshape" else operands(node)
    return any(0 in fixed_shape(value) for value in (*data, *node.outputs))


def _round_weights(graph: Graph) -> None:
    """To TF32, once, where a kernel would have to do it at every load. A depthwise one uses no tensor cores."""

    @functools.cache  # the rounds of a loop share their weights
    def rounded(value: Value) -> Value:
        array = np.asarray(constant_of(value))
        nearest = ((array.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
        return new_constant(np.where(np.isnan(array), array, nearest))

    for node in graph:
        if node.op_type in (*groups.HEAVY, "Attention", "JoinedConv") and not is_depthwise(node):
            for index, value in enumerate(node.inputs[:3]):
                if value and constant_of(value) is not None and dtype_of(value) == np.float32:
                    node.replace_input_with(index, rounded(value))
