"""Nodes that must run even though no output depends on them."""

from onnx_ir import Node

from graphkiln.ir.values import HOST

ASSERT = "Assert"
"""A host op. It takes a condition and the tensors to show if that is false, and gives the condition."""


def has_effect(node: Node) -> bool:
    return node.domain == HOST and node.op_type == ASSERT
