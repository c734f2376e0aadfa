"""Variables and tables, as values that are handed from each write to the next.

A handle is known while the graph is lowered, and `op.state` says what it holds at that point. So a table that the
outputs only read is a constant, and a variable that a loop changes is one more variable of that loop.
"""

from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir.effects import require
from graphkiln.ir.values import constant_of
from graphkiln.ops.registry import Op
from graphkiln.signature import STRING
from graphkiln.tfgraph import Node
from graphkiln.tfgraph.resources import WRITERS, both_versions
from graphkiln.tfgraph.restore import shared_identity

_RESOURCE = "resource"
_TAKERS = WRITERS | {
    *both_versions("LookupTableExport", "LookupTableFind", "LookupTableSize"),
    *("IsVariableInitialized", "VarIsInitializedOp"),
}


@dataclass(frozen=True)
class Slot:
    """A resource has two: what it holds, and whether that has been set."""

    key: str
    is_flag: bool = False


def new_handle(op: Op, blank: Value, *, is_set: bool) -> Value:
    """For the resource that the node in hand makes."""
    key = shared_identity(op.node)
    op.state.setdefault(Slot(key), blank)
    op.state.setdefault(Slot(key, is_flag=True), op.constant(is_set))
    handle = op.constant(b"", STRING)
    handle.meta[_RESOURCE] = op.node
    return handle


def is_handle(value: Value) -> bool:
    return _RESOURCE in value.meta


def takes_handle(node: Node, index: int) -> bool:
    """All other inputs are read as the node runs. As on TensorFlow's CPU, an Identity of a variable is no copy."""
    return node.op in ("Identity", "IdentityN") or (index == 0 and node.op in _TAKERS)


def maker_of(handle: Value) -> Node:
    if not is_handle(handle):
        raise UnsupportedError("its variable or table is chosen at run time, or is of an unknown kind")
    return handle.meta[_RESOURCE]


def is_set(op: Op, handle: Value) -> Value:
    return op.capture(op.state[Slot(shared_identity(maker_of(handle)), is_flag=True)])


def load(op: Op, handle: Value) -> Value:
    maker, flag = maker_of(handle), is_set(op, handle)
    complaint = f"it reads {maker.name!r}, which nothing has given a value"
    if (known := constant_of(flag)) is not None and not known:
        raise ModelError(complaint)
    require(op, flag, complaint)
    return op.capture(op.state[Slot(shared_identity(maker))])


def store(op: Op, handle: Value, value: Value) -> Value:
    key = shared_identity(maker_of(handle))
    if value.dtype != op.state[Slot(key)].dtype:
        raise ModelError(f"its value is not of the type that {maker_of(handle).name!r} holds")
    op.state[Slot(key)] = value
    if not is_true(op.state[Slot(key, is_flag=True)]):
        op.state[Slot(key, is_flag=True)] = op.constant(True)
    return handle


def changeable(op: Op) -> list[Slot]:
    """The slots that a branch or a loop may change. What has been set stays set."""
    slots = ((slot, value) for slot, value in op.state.items() if slot.key in op.resources.written)
    return [slot for slot, value in slots if not (slot.is_flag and is_true(value))]


def is_true(flag: Value) -> bool:
    return bool(constant_of(flag) == np.True_)
