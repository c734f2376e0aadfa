"""The ranges that a model states itself, in the fake-quantisation nodes that it was trained with."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.lineage import keeping_names, name_of
from graphkiln.ir.replay import copy_node, rebuild
from graphkiln.ir.values import constant_of, origin, shape_of
from graphkiln.precision.quantize import Range
from graphkiln.tfgraph import InferenceGraph
from graphkiln.tfgraph.lookup import Lookup

_FAKE_QUANT = ("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars")
_ROUND_TRIPS = ("QuantizeAndDequantize", "QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")


def stated_ranges(source: InferenceGraph) -> dict[str, Range]:
    """By tensor name, for each node that rounds to 8 bits over one constant range."""
    ranges, lookup = {}, Lookup(source)
    for node in source.nodes:
        is_fake = node.op in _FAKE_QUANT
        is_given = is_fake or (node.op in _ROUND_TRIPS and node.attrs.get("range_given"))
        if not is_given or node.attrs.get("num_bits", 8) != 8:
            continue
        if len(node.inputs) == 3:
            bounds = [lookup.floats(ref) for ref in node.inputs[1:]]
        elif is_fake:
            bounds = [np.array(node.attrs.get("min", -6.0)), np.array(node.attrs.get("max", 6.0))]
        else:
            bounds = [np.array(node.attrs.get(key, 0.0)) for key in ("input_min", "input_max")]
        low, high = (np.nan if each is None or each.size != 1 else float(each.item()) for each in bounds)
        if low < high:
            step = (high - low) / 255
            zero = round(min(max(-low / step, 0), 255))  # TensorFlow moves the range so that zero is a level
            ranges[f"{node.name}:0"] = (-zero * step, (255 - zero) * step) if is_fake else (low, high)
    return ranges


def without_rounding(graph: Graph, stated: Mapping[str, Range]) -> tuple[Graph, dict[str, Range]]:
    """Only the clipping of those nodes is left, since real quantisation now does their rounding.

    Also gives the ranges that follow from theirs.
    """
    if not stated:
        return graph, {}
    ranges = dict(stated)

    def visit(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        if node.op_type == "Mul" and (bounds := stated.get(name_of(node.outputs[0]))):
            x = next(each for each in inputs if each and constant_of(each) is None)
            while (step := x.producer()) and origin(step) == origin(node):
                x = next(each for each in step.inputs if each and constant_of(each) is None)
            return [op.Clip(x, *bounds)]
        if node.op_type in ("AveragePool", "Concat", "MaxPool", "ReduceMean", "Slice"):
            parts = [ranges.get(name_of(each)) for each in node.inputs if each and each.dtype == node.outputs[0].dtype]
            if all(parts) and (ends := [end for part in filter(None, parts) for end in part]):
                ranges.setdefault(name_of(node.outputs[0]), (min(ends), max(ends)))
        return copy_node(op, node, inputs)

    return rebuild(graph, [shape_of(value) for value in graph.inputs], keeping_names(visit)), ranges
