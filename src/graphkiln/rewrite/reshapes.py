"""Shorten chains of reshapes."""

from onnx_ir import Node, Value

from graphkiln.ir import Builder, groups
from graphkiln.ir.values import attributes, made_by, static_shape
from graphkiln.rewrite.driver import rule


@rule(*groups.RESHAPES)
def skip_inner_reshape(op: Builder, node: Node) -> Value | None:
    if not (inner := made_by(node.inputs[0], *groups.RESHAPES)):
        return None
    # A reshape to sizes that are not known to fit may be there to refuse an input, and must stay.
    if inner.op_type == "Reshape" and static_shape(inner.inputs[0]) is None:  # type: ignore[arg-type]
        return None
    if (shape := static_shape(node.outputs[0])) is not None and static_shape(inner.outputs[0]) is not None:
        return op.reshape(inner.inputs[0], list(shape))  # type: ignore[arg-type]
    if node.op_type == "Reshape" and attributes(node).get("allowzero"):
        return op.reshape(inner.inputs[0], node.inputs[1])  # type: ignore[arg-type]
    return None


RULES = (skip_inner_reshape,)
