"""Lower an op that needs the rank of an operand which the graph leaves open: once for each rank that it can have."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir import control
from graphkiln.ir.effects import require
from graphkiln.ir.elements import elements_of
from graphkiln.ir.values import UnknownRankError
from graphkiln.ops import handles
from graphkiln.ops.extents import shaped
from graphkiln.ops.registry import LOWERINGS, Op
from graphkiln.tfgraph import Node

MAX_OPEN_RANK = 5
_MAX_OPEN_OPERANDS = 2  # the forms multiply


def lower_at_any_rank(op: Op, node: Node, inputs: Sequence[Value], settled: int = 0) -> Sequence[Value]:
    try:
        return LOWERINGS[node.op](op, node, inputs)
    except UnknownRankError as error:
        unknown = [each for each in inputs if each.shape is None and not elements_of(each)]
        # A write to a variable would not outlast its arm.
        if not unknown or settled == _MAX_OPEN_OPERANDS or any(map(handles.is_handle, inputs)):
            raise
        x, refusal = error.value if error.value in unknown else unknown[0], error

    def at(inner: Op, rank: int) -> Sequence[Value]:
        sizes = inner.Gather(inner.Shape(x), np.arange(rank))
        ranked = shaped(inner.reshape(x, sizes), [None] * rank)
        operands = [ranked if each is x else inner.capture(each) for each in inputs]
        return lower_at_any_rank(inner, node, operands, settled + 1)

    def fits(rank: int) -> bool:
        try:
            at(trial := op.nested(), rank)
        except ModelError:
            return False
        trial.finish([])
        return True

    def choose(inner: Op, ranks: Sequence[int]) -> Sequence[Value]:
        first, *rest = ranks
        if not rest:
            return at(inner, first)
        is_first = inner.Equal(found, first)
        return control.branch(inner, is_first, lambda arm: at(arm, first), lambda arm: choose(arm, rest))

    if not (ranks := list(filter(fits, range(MAX_OPEN_RANK + 1)))):
        raise refusal
    found = op.Size(op.Shape(x))
    is_among = reduce(op.Or, (op.Equal(found, rank) for rank in ranks))
    require(op, is_among, f"the rank of its input must be one of {ranks}, but is", found)
    return choose(op, ranks)
