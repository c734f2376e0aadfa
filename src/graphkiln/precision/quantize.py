"""Run the heavy layers of a float32 graph in 8 bits, written as QuantizeLinear and DequantizeLinear pairs.

Each such layer reads DQ(Q(x)) with one scale for the tensor, and DQ(weights) with one for each output channel.
Scales, biases and the layer's own result are float32.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.lineage import keeping_names, name_of
from graphkiln.ir.replay import copy_node, rebuild
from graphkiln.ir.values import constant_of, dtype_of, made_by, operands, optional_operand, origin, shape_of
from graphkiln.precision.placing import Places, for_cpu, for_gpu, is_layer

Range = tuple[float, float]

_LARGEST_BIAS = 2**30  # in units of the product of the scales: kernels may hold it in an int32
_SMALLEST_SCALE = 1e-15  # so that the product of two is a normal float32


@dataclass(frozen=True)
class Form:
    activations: np.dtype
    weights: np.dtype
    largest: int
    """Of a weight, and of a symmetric activation."""

    def scale_and_zero(self, bounds: Range) -> tuple[np.ndarray, np.ndarray]:
        low, high = min(bounds[0], 0), max(bounds[1], 0)
        is_unsigned = self.activations == np.uint8
        scale = max((high - low) / 255 if is_unsigned else max(high, -low) / self.largest, _SMALLEST_SCALE)
        return np.array(scale, np.float32), np.array(round(-low / scale) if is_unsigned else 0, self.activations)


UNSIGNED = Form(np.dtype(np.uint8), np.dtype(np.int8), 127)
SYMMETRIC = Form(np.dtype(np.int8), np.dtype(np.int8), 127)
FLOAT8 = Form(np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e4m3fn), 448)


def quantized(graph: Graph, form: Form, ranges: Mapping[str, Range], raised: Collection[str] = ()) -> Graph:
    """`ranges` is by tensor name. A layer whose input has none stays as it is, as do those in `raised`."""
    graph = _with_norms_as_layers(graph, raised) if form is UNSIGNED else graph
    layers = {node for node in graph if is_layer(node) and origin(node) not in raised}
    layers = {node for node in layers if name_of(operands(node)[0]) in ranges}
    places = (for_cpu if form is UNSIGNED else for_gpu)(graph, layers)
    done: dict[Value, tuple[Value, Value]] = {}

    def scale_and_zero(value: Value) -> tuple[np.ndarray, np.ndarray]:
        return form.scale_and_zero(ranges.get(name_of(places.scale_owner(value))) or ranges[name_of(value)])

    def read(op: Builder, node: Node, old: Value | None, new: Value | None) -> Value | None:
        if old is None or (old, node) not in places.edges or name_of(old) not in ranges:
            return new
        if old not in done:
            scale, zero = scale_and_zero(old)
            levels = op.QuantizeLinear(new, scale, zero)
            done[old] = levels, op.DequantizeLinear(levels, scale, zero)
        return done[old][node.op_type != "Shape"]

    def visit(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        inputs = [read(op, node, old, new) for old, new in zip(node.inputs, inputs, strict=True)]
        if node in layers:
            inputs[1] = _weights(op, node, form, float(scale_and_zero(operands(node)[0])[0]))
        return copy_node(op, node, inputs)

    return rebuild(graph, [shape_of(value) for value in graph.inputs], keeping_names(visit))


def tensors_to_calibrate(graph: Graph) -> set[str]:
    """The names of those that any form may need, so that one calibration serves every device."""
    unsigned = _with_norms_as_layers(graph, ())
    places: list[Places] = [
        for_cpu(unsigned, set(filter(is_layer, unsigned))),
        for_gpu(graph, set(filter(is_layer, graph))),
    ]
    return {name_of(value) for each in places for value, _ in each.edges}


def _weights(op: Builder, layer: Node, form: Form, input_scale: float) -> Value:
    weights, bias = constant_of(layer.inputs[1]), constant_of(optional_operand(layer, 2))
    assert weights is not None
    axis = 0 if layer.op_type == "Conv" else 1
    others = tuple(each for each in range(weights.ndim) if each != axis)
    scales = np.maximum(np.abs(weights).max(others) / form.largest, _SMALLEST_SCALE)
    if bias is not None:  # a channel that batch norm has all but shut off is little more than its bias
        scales = np.maximum(scales, np.abs(bias) / input_scale / _LARGEST_BIAS)
    levels = np.clip(weights / np.expand_dims(scales, others), -form.largest, form.largest)
    levels = (levels if form is FLOAT8 else np.rint(levels)).astype(form.weights, order="C")
    return op.DequantizeLinear(levels, scales, np.zeros(len(scales), form.weights), axis=axis)


def _with_norms_as_layers(graph: Graph, raised: Collection[str]) -> Graph:
    """A batch norm that follows a sum has no convolution to fold into. As a depthwise one, it can stay in 8 bits."""

    def visit(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        product = made_by(node.inputs[0], "Mul") if node.op_type == "Add" and origin(node) not in raised else None
        if product and len(product.outputs[0].uses()) == 1 and (copy := made_by(inputs[0], "Mul")):
            x = operands(product)[0]
            scale, shift = _per_channel(operands(product)[1], x), _per_channel(operands(node)[1], x)
            if scale is not None and shift is not None and made_by(x, "Add", "AveragePool", "Concat", "MaxPool"):
                ones = [1] * (len(x.shape or ()) - 1)
                return [op.Conv(copy.inputs[0], scale.reshape(-1, *ones), shift, group=len(scale))]
        return copy_node(op, node, inputs)

    return rebuild(graph, [shape_of(value) for value in graph.inputs], keeping_names(visit))


def _per_channel(value: Value, x: Value) -> np.ndarray | None:
    array, shape = constant_of(value), shape_of(x) or ()
    if array is None or len(shape) != 4 or dtype_of(x) != np.float32:
        return None
    return array.reshape(-1) if (1, 1, 1, 1, *array.shape)[-4:] == (1, shape[1], 1, 1) else None
