"""What resources hold before the first call, and what a call leaves for the next."""

from collections import ChainMap
from collections.abc import Iterable, Mapping

import numpy as np
from onnx_ir import Node, Value

from graphkiln.errors import UnsupportedError, listing
from graphkiln.ir.effects import READ_STATE, WRITE_STATE, has_effect
from graphkiln.ir.values import HOST, constant_of, dtype_of, operands, origin, spec_of
from graphkiln.ops.handles import Slot
from graphkiln.ops.registry import Op
from graphkiln.ops.walk import Walk
from graphkiln.signature import Shape
from graphkiln.tfgraph.graph import Resources
from graphkiln.tfgraph.regions import nested

Varying = Mapping[Slot, Shape | None]
"""The slots that differ from call to call, each with the shape that it always has."""


def first_values(resources: Resources, walk: Walk) -> dict[Slot, Value]:
    """Run the setup, by folding it."""
    op = Op.starting(resources, {}, may_grow=True)
    walk.region(op, nested(resources.setup, (), ()), ChainMap())
    walk.refusals.raise_any(resources.setup, ())
    unfinished = [slot.key for slot, value in op.state.items() if constant_of(value) is None]
    if names := unfinished or [origin(node) for node in op.graph if has_effect(node)]:
        raise UnsupportedError(f"The model's init op is random, loops or fails a check, at {listing(names)}.")
    return op.state


class Call:
    """One try at lowering a call, which takes it that only the `varying` slots differ from their first values."""

    def __init__(self, op: Op, varying: Varying) -> None:
        self._op, self._varying = op, varying
        self._reads: dict[Node | None, Slot] = {}
        for number, (slot, shape) in enumerate(varying.items()):
            op.origin, types = slot.key, [(dtype_of(op.state[slot]), shape)]
            (op.state[slot],) = op.emit(READ_STATE, [op.state[slot]], {"slot": number}, types=types, domain=HOST)
            self._reads[op.state[slot].producer()] = slot
        self._before = dict(op.state)

    def varying(self) -> Varying:
        """What has turned out to vary. If that is more than was assumed, the call must be lowered again."""
        found = dict(self._varying)
        for slot, before in self._before.items():
            if (after := self._op.state[slot]) is not before and slot.key in self._op.resources.lasting:
                found[slot] = _common_shape(spec_of(before).shape, spec_of(after).shape)
        return found

    def keep(self, outputs: Iterable[Value]) -> None:
        """Keep the slots that a later call's answer can depend on. A count of calls that nothing reads is dropped."""
        op, seen = self._op, set()
        pending = [*(value.producer() for value in outputs), *filter(has_effect, op.graph)] if self._reads else []
        pending += [node for node, slot in self._reads.items() if slot.key in op.resources.shared]
        while pending:
            if (node := pending.pop()) is None or node in seen:
                continue
            seen.add(node)
            pending += [value.producer() for value in operands(node)]
            if slot := self._reads.get(node):
                op.origin, attrs = slot.key, {"slot": node.attributes["slot"].value}
                (done,) = op.emit(WRITE_STATE, [op.state[slot]], attrs, types=[(np.dtype(bool), ())], domain=HOST)
                pending.append(done.producer())


def _common_shape(first: Shape | None, second: Shape | None) -> Shape | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))
