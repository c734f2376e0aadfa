"""A precision, with the layers that are excepted from it."""

from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx_ir import Graph, Node

from graphkiln.errors import InputError, counted, listing
from graphkiln.ir import groups
from graphkiln.ir.values import dtype_of, is_float, made_by, operands
from graphkiln.precision.narrow import narrowed
from graphkiln.precision.quantize import FLOAT8, SYMMETRIC, UNSIGNED, Range, quantized

PRECISIONS = ("auto", "fp32", "tf32", "fp16", "bf16", "int8", "fp8")
EIGHT_BIT = ("int8", "fp8")

_NARROW_TYPES = {"fp16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}
_NAMES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float8_e4m3fn": "fp8"}


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"Unknown precision {precision!r}. Choose from {listing(PRECISIONS)}.")


@dataclass(frozen=True)
class Scheme:
    precision: str
    for_gpu: bool = False
    """A GPU's 8 bits are symmetric, with FP16 around them. The CPU's are unsigned, with FP32 around them."""
    calibrator: str = "max"
    raised: tuple[str, ...] = ()
    """The layers that are not in 8 bits, by their TensorFlow nodes."""
    wide: tuple[str, ...] = ()
    """The layers that are not in 16 bits."""

    def __str__(self) -> str:
        excepted = self.raised if self.precision in EIGHT_BIT else self.wide
        return self.precision + (f" but for {counted(excepted, 'layer')}" if excepted else "")

    def applied(self, graph: Graph, ranges: Mapping[str, Range] | None = None) -> Graph:
        """TF32 is a way to multiply float32 tensors, so it is the back end's matter and leaves the graph alone."""
        if self.precision in _NARROW_TYPES:
            return narrowed(graph, _NARROW_TYPES[self.precision], self.wide)
        if self.precision not in EIGHT_BIT:
            return graph
        form = FLOAT8 if self.precision == "fp8" else SYMMETRIC if self.for_gpu else UNSIGNED
        graph = quantized(graph, form, ranges or {}, self.raised)
        return graph if form is UNSIGNED else narrowed(graph, _NARROW_TYPES["fp16"], self.wide)


def layer_precisions(graph: Graph) -> dict[Node, str]:
    """The type that each convolution and matrix product multiplies in."""
    found = {}
    for node in graph.all_nodes():
        if not node.domain and node.op_type in groups.HEAVY and is_float(value := operands(node)[0]):
            dequantize = made_by(operands(node)[1], "DequantizeLinear")
            name = dtype_of(operands(dequantize)[0] if dequantize else value).name
            found[node] = _NAMES.get(name, name)
    return found
