"""Which nodes the GPU takes. The others run on the CPU, and the user is told why."""

from onnx_ir import Node

from graphkiln.ir import groups
from graphkiln.ir.values import constant_of, dtype_of, operands
from graphkiln.runtime import unrolling
from graphkiln.runtime.cuda.fusion.fuser import FUSED_OPS
from graphkiln.runtime.cuda.kernels.tactic import Target
from graphkiln.runtime.cuda.kernels.types import BFLOAT16, FLOAT8, is_floating
from graphkiln.runtime.cuda.rules import EXPANDED_OPS
from graphkiln.runtime.suppression import NMS, suppression_from

_WHOLE = frozenset({"bool", "int8", "int16", "int32", "int64", "uint8"})
_MULTIPLIED = frozenset({"bfloat16", "float16", "float32"})
_MOST_SELECTED = 2048
"""The kernels find a few dozen at a time, which is no way to sort."""


def objection(node: Node, target: Target) -> str | None:
    dtypes = {dtype_of(value) for value in (*operands(node), *node.outputs)}
    first = dtype_of(operands(node)[0])
    if node.op_type not in FUSED_OPS | EXPANDED_OPS | {"Shape", "Size"}:
        return f"the GPU has no kernel for its {node.op_type}; it costs little if it is near the model's start or end"
    if node.op_type == "MaxPool" and len(node.outputs) > 1:
        return "the GPU's pools do not give the places of their maxima"
    if odd := sorted(dtype.name for dtype in dtypes if dtype.name not in _WHOLE and not is_floating(dtype)):
        return f"the GPU's kernels do not take {odd[0]}"
    if node.op_type in groups.HEAVY and first.name not in _MULTIPLIED:
        return f"the GPU multiplies matrices of float32 and narrower floats, and not of {first.name}"
    if FLOAT8 in dtypes and target.capability < 89:
        return "this GPU has no FP8; build the engine in int8 or fp16"
    if BFLOAT16 in dtypes and target.capability < 80:
        return "this GPU has no BF16; build the engine in fp16"
    if node.op_type == "Pow" and not is_floating(first):
        return "the GPU has no kernel for powers of integers"
    if node.op_type in groups.RECURRENT:
        is_worth_it = unrolling.is_worth_unrolling(node)
        return unrolling.obstacle(node) or None if is_worth_it else "its matrices are too small to gain from the GPU"
    if node.op_type == "TopK":
        if (k := constant_of(node.inputs[1])) is None or k.item() > _MOST_SELECTED:
            return f"the GPU finds the top k only for a constant k of up to {_MOST_SELECTED:,}"
        return f"the GPU does not rank {first.name}" if first.itemsize > 4 else None
    return _objection_to_suppression(node) if node.op_type == NMS else None


def _objection_to_suppression(node: Node) -> str | None:
    if (found := suppression_from(node)) is None:
        return (
            "the number of its results depends on the data; the GPU takes combined_non_max_suppression, and "
            "pad_to_max_output_size=True, with constant sizes"
        )
    most, overlap, least = map(constant_of, node.inputs[2:])
    if most is None or overlap is None or least is None or most <= 0 or not 0 <= overlap <= 1:
        return "the GPU needs constants for its thresholds and for the most boxes of a class"
    if found.total > _MOST_SELECTED:
        return f"the GPU keeps at most {_MOST_SELECTED:,} boxes of a picture"
    return None
