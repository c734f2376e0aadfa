"""Fold explicit zero padding into the convolution that follows it."""

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.values import attributes, constant_of, made_by, optional_operand
from graphkiln.rewrite.driver import rule


@rule("Conv")
def pad_into_convolution(op: Builder, node: Node) -> Value | None:
    attrs = attributes(node)
    if not (pad := made_by(node.inputs[0], "Pad")) or "pads" not in attrs or optional_operand(pad, 3):
        return None
    pads, fill = constant_of(pad.inputs[1]), optional_operand(pad, 2)
    with_zeros = fill is None or np.array_equal(constant_of(fill), 0)  # type: ignore[arg-type]
    if pads is None or not with_zeros or attributes(pad).get("mode", "constant") != "constant":
        return None
    pairs = pads.reshape(2, -1)
    if pairs[:, :2].any() or pairs.min() < 0:
        return None
    total = (pairs[:, 2:].reshape(-1) + attrs["pads"]).tolist()
    return op.Conv(pad.inputs[0], *node.inputs[1:], **attrs | {"pads": total})


RULES = (pad_into_convolution,)
