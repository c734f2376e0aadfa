"""Nodes that must run even though no output depends on them."""

from typing import TYPE_CHECKING

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir.bodies import bodies
from graphkiln.ir.values import HOST, constant_of
from graphkiln.signature import STRING

if TYPE_CHECKING:
    from graphkiln.ir.builder import Builder

ASSERT = "Assert"
"""A host op. It takes a condition and the tensors to show if that is false, and gives True."""
READ_STATE, WRITE_STATE = "ReadState", "WriteState"
"""Host ops outside any body. One gives what the last call left in a slot, and the other leaves that for the next."""
IN_TENSORFLOW, STATEFUL_IN_TENSORFLOW = "TensorFlow", "StatefulTensorFlow"
"""Host ops that run one node in TensorFlow. They take its NodeDef and then its inputs."""


def has_effect(node: Node) -> bool:
    if node.domain == HOST:
        return node.op_type in (ASSERT, WRITE_STATE, STATEFUL_IN_TENSORFLOW)
    return any(has_effect(each) for body in bodies(node).values() for each in body)


def only_checks(node: Node) -> bool:
    """Whether the node has an effect, and that effect is at most to fail the run."""
    effects = [each for body in bodies(node).values() for each in body if has_effect(each)]
    return all(map(only_checks, effects)) if effects else node.domain == HOST and node.op_type == ASSERT


def require(op: "Builder", condition: Value, *data: Value | str, summarize: int = 8) -> Value:
    """Fail the run with an InputError that shows `data`, unless all of `condition` is true."""
    if (known := constant_of(condition)) is not None and known.all():
        return op.constant(True)
    shown = [op.constant(each.encode(errors="replace"), STRING) if isinstance(each, str) else each for each in data]
    return op.emit(ASSERT, [condition, *shown], {"summarize": summarize}, types=[(np.dtype(bool), ())], domain=HOST)[0]
