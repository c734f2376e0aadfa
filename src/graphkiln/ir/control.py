"""Write branches and loops, and find the shapes that hold whichever way they run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir.bodies import CONTROL, IF, LOOP
from graphkiln.ir.builder import Builder
from graphkiln.ir.counting import is_counter, round_count
from graphkiln.ir.effects import ASSERT, require
from graphkiln.ir.elements import Elements, either, elements_of, with_elements
from graphkiln.ir.values import HOST, Dim, attributes, constant_of, dtype_of, operands, origin, shape_of
from graphkiln.signature import type_name

Writer = TypeVar("Writer", bound=Builder)
Arm = Callable[[Writer], Sequence[Value]]


@dataclass(frozen=True)
class _Kind:
    dtype: np.dtype
    shape: tuple[Dim | None, ...] | None
    elements: Elements | None

    @classmethod
    def of(cls, value: Value) -> "_Kind":
        elements = elements_of(value)
        return cls(dtype_of(value), shape_of(value), elements and elements.vague())

    def widened(self, value: Value) -> "_Kind":
        """What holds of both this and `value`."""
        if dtype_of(value) != self.dtype:
            raise ModelError(f"a tensor is both {type_name(self.dtype)} and {type_name(dtype_of(value))}")
        shape, other = self.shape, shape_of(value)
        if shape is not None and other is not None and len(shape) == len(other):
            shape = tuple(a if a == b else None for a, b in zip(shape, other, strict=True))
        else:
            shape = None
        return _Kind(self.dtype, shape, either(self.elements, elements_of(value)))


def branch(op: Writer, predicate: Value, then: Arm[Writer], otherwise: Arm[Writer]) -> list[Value]:
    """The results of one arm or the other. An arm that cannot be taken is not called."""
    if (known := constant_of(predicate)) is not None:
        return list((then if known.all() else otherwise)(op))
    name, arms = op.origin, (then, otherwise)
    inners, results = (op.nested(), op.nested()), []
    conditions = predicate, op.Not(predicate)
    for index, (inner, arm) in enumerate(zip(inners, arms, strict=True)):
        try:
            results.append(arm(inner))
        except UnsupportedError:
            raise
        except ModelError as error:  # the predicate may be there to keep such shapes from this arm
            require(op, conditions[1 - index], str(error))
            return list(arms[1 - index](op))

    pairs = list(zip(*results, strict=True))
    shared = [_shared(inners, pair) for pair in pairs]
    pairs = [pair for pair, value in zip(pairs, shared, strict=True) if value is None]
    for index, inner in enumerate(inners):
        inner.finish(pair[index] for pair in pairs)
    if all(node.op_type == ASSERT for inner in inners for node in inner.graph):
        _hoist_assertions(op, inners[0], conditions[1])
        _hoist_assertions(op, inners[1], conditions[0])
        return [value for value in shared if value is not None]

    captured = list(dict.fromkeys(value for inner in inners for value in _captured(inner)))
    for inner in inners:
        _set_inputs(inner, [inner.capture(value) for value in captured])
    kinds = [_Kind.of(first).widened(second) for first, second in pairs]
    attrs = {"then_branch": inners[0].graph, "else_branch": inners[1].graph}
    op.origin = name
    outputs = iter(_emit(op, IF, [predicate, *captured], attrs, kinds))
    return [next(outputs) if value is None else value for value in shared]


def _shared(inners: Sequence[Builder], pair: Sequence[Value]) -> Value | None:
    """The value from outside that both arms give, if they do."""
    first, second = (inner.source_of(value) for inner, value in zip(inners, pair, strict=True))
    return first if first is second else None


def _hoist_assertions(op: Builder, inner: Builder, is_skipped: Value) -> None:
    """TensorFlow wraps each assertion in a branch, only so as not to fetch its data."""
    for node in inner.graph:
        condition, *data = (inner.source_of(value) or value for value in operands(node))
        op.origin = origin(node)
        require(op, op.Or(is_skipped, condition), *data, **attributes(node))


@dataclass(frozen=True)
class Variable:
    initial: Value
    current: Value
    following: Value
    kind: _Kind

    @property
    def is_counter(self) -> bool:
        return is_counter(self.initial, self.current, self.following)


@dataclass(frozen=True)
class Body:
    """A loop's body, which may still be changed."""

    op: Builder
    go: Value
    """Whether another round follows."""
    variables: Sequence[Variable]
    rows: Sequence[Value]
    """Each of these comes out of the loop stacked, with one row for a round."""


Step = Callable[[Writer, Sequence[Value]], tuple[Value, Sequence[Value], Sequence[Value]]]
"""Writes one round. From the variables, it gives whether to go on, their next values, and the rows."""


def loop_body(op: Writer, initial: Sequence[Value], step: Step[Writer]) -> Body:
    """Assume that the variables keep their shapes, and write the body again for as long as that proves wrong."""
    kinds = [_Kind.of(value) for value in initial]
    while True:
        inner = op.nested()
        current = [with_elements(inner.input(kind.dtype, kind.shape), kind.elements) for kind in kinds]
        go, following, rows = step(inner, current)
        wider = [kind.widened(value) for kind, value in zip(kinds, following, strict=True)]
        # A list that the body only writes changes nothing else by the shapes that it gains.
        settled = (
            old == new or (_only_gains_shapes(old, new) and is_only_written(value, result))
            for old, new, value, result in zip(kinds, wider, current, following, strict=True)
        )
        if all(settled):
            return Body(inner, go, list(map(Variable, initial, current, following, wider)), rows)
        kinds = wider


def _only_gains_shapes(old: _Kind, new: _Kind) -> bool:
    if old.elements is None or new.elements is None:
        return False
    return replace(old, elements=replace(old.elements, written=new.elements.written)) == new


def is_only_written(current: Value, following: Value) -> bool:
    """Whether one list op makes `following` from `current`, and nothing else in the body reads either."""
    readers = [use.node for use in current.uses()]
    return readers == [following.producer()] and readers[0].domain == HOST and not following.uses()


def loop(op: Builder, go: Value, body: Body) -> tuple[Sequence[Value], Sequence[Value]]:
    """The variables' last values, and the stacked rows."""
    inner, variables = body.op, body.variables
    rounds = round_count(go, body.go, [each.following for each in variables if each.is_counter])
    inner.finish([body.go, *(each.following for each in variables), *body.rows])
    captured = _captured(inner)
    _set_inputs(inner, [*(each.current for each in variables), *map(inner.capture, captured)])
    # With no rounds, the free sizes of a row are not known even at run time.
    stacks = [_Kind(dtype_of(row), _stacked_shape(rounds, shape_of(row)), None) for row in body.rows]
    inputs = [go, *(each.initial for each in variables), *captured]
    attrs = {"body": inner.graph, "carried": len(variables)}
    outputs = _emit(op, LOOP, inputs, attrs, [*(each.kind for each in variables), *stacks])
    return outputs[: len(variables)], outputs[len(variables) :]


def _stacked_shape(rounds: Dim, row: Sequence[Dim] | None) -> tuple[Dim | None, ...] | None:
    return None if row is None else (rounds, *(size if isinstance(size, int) else None for size in row))


def _emit(op: Builder, op_type: str, inputs: Sequence[Value], attrs: dict, kinds: Sequence[_Kind]) -> list[Value]:
    outputs = op.emit(op_type, inputs, attrs, types=[(kind.dtype, kind.shape) for kind in kinds], domain=CONTROL)
    return [with_elements(value, kind.elements) for value, kind in zip(outputs, kinds, strict=True)]


def _captured(inner: Builder) -> list[Value]:
    return [outer for outer, parameter in inner.captured.items() if parameter.uses()]


def _set_inputs(inner: Builder, inputs: Iterable[Value]) -> None:
    inner.graph.inputs.clear()
    inner.graph.inputs.extend(inputs)
