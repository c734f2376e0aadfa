"""Lower a graph's nodes in order, and go into its branches and loops."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir import control
from graphkiln.ir.values import constant_of
from graphkiln.ops import fallback, handles, lists
from graphkiln.ops.forbidden import why_forbidden
from graphkiln.ops.operands import scalar
from graphkiln.ops.ranks import lower_at_any_rank
from graphkiln.ops.refusals import NEEDS_TENSORFLOW, Refusals
from graphkiln.ops.registry import LOWERINGS, Op
from graphkiln.tfgraph import Node, Ref
from graphkiln.tfgraph.regions import Arm, Branch, Loop, Region
from graphkiln.tfgraph.resources import WRITERS

Scope = ChainMap[Ref, Value]


class _LeftOutError(Exception):
    """A value is missing because of a refusal that is already on record."""


class Walk:
    """Past a refused node, others are still checked as far as can be."""

    def __init__(self, *, may_fall_back: bool) -> None:
        self.refusals = Refusals()
        self._may_fall_back = may_fall_back

    def region(self, op: Op, region: Region, scope: Scope) -> Scope:
        """`scope` with the outputs of the region's nodes."""
        scope = scope.new_child()
        for item in region.items:
            node = item if isinstance(item, Node) else item.node
            self.refusals.reasons.pop(node.name, None)  # from an earlier try at a loop's body
            try:
                for ref, value in self._item(op, item, scope).items():
                    scope.setdefault(ref, value)  # a tensor that is fed stays fed
                continue
            except ModelError as error:
                self.refusals.add(node, error)
            except _LeftOutError:
                pass
            self.refusals.left_out.update([node.name] if isinstance(item, Node) else item.ends)
        return scope

    def _item(self, op: Op, item: Node | Branch | Loop, scope: Scope) -> dict[Ref, Value]:
        if isinstance(item, Branch):
            return self._branch(op, item, scope)
        if isinstance(item, Loop):
            return self._loop(op, item, scope)
        return {Ref(item.name, port): value for port, value in enumerate(self._node(op, item, scope))}

    def _node(self, op: Op, node: Node, scope: Scope) -> Sequence[Value]:
        self._check(node)
        op.origin = node.name
        inputs = [self._value(op, ref, scope, handles.takes_handle(node, at)) for at, ref in enumerate(node.inputs)]
        try:
            _check_lowering(node)
            return lower_at_any_rank(op, node, inputs)
        except UnsupportedError as error:
            if not self._may_fall_back or why_forbidden(node.op):
                raise
            try:
                return fallback.lower(op, node, inputs)
            except UnsupportedError as obstacle:
                raise (error if node.op in LOWERINGS else obstacle) from None

    def _check(self, node: Node) -> None:
        """As far as can be told without its inputs."""
        if not self._may_fall_back or why_forbidden(node.op):
            _check_lowering(node)
        elif node.op not in LOWERINGS:
            fallback.definition_of(node)

    def _value(self, op: Op, ref: Ref, scope: Scope, as_handle: bool = False) -> Value:
        if (value := scope.get(ref)) is not None:
            return handles.load(op, value) if handles.is_handle(value) and not as_handle else op.capture(value)
        if ref.node in self.refusals.left_out:
            raise _LeftOutError
        raise UnsupportedError(f"its input {str(ref)!r} is not available")

    def _openers(self, op: Op, item: Branch | Loop, refs: Sequence[Ref], scope: Scope) -> list[Value]:
        """The values that `item` starts from. Without them, the ops within it can still be checked."""
        try:
            return [self._value(op, ref, scope, isinstance(item, Loop)) for ref in refs]
        except _LeftOutError:
            for node in _nodes_within(item):
                try:
                    self._check(node)
                except ModelError as error:
                    self.refusals.add(node, error)
            raise

    def _branch(self, op: Op, branch: Branch, scope: Scope) -> dict[Ref, Value]:
        op.origin = branch.node.name
        selector = scalar(op, *self._openers(op, branch, [branch.selector], scope))
        is_known, slots = constant_of(selector) is not None, handles.changeable(op)
        for name in branch.ends:
            self.refusals.decided.pop(name, None)

        def choose(inner: Op, first: int, last: int) -> list[Value]:
            if first == last:
                if is_known:
                    self.refusals.decided |= dict.fromkeys(branch.ends, branch.arms[first].roots)
                results = self._arm(inner, branch.arms[first], scope, is_certain=is_known)
                return [*results, *map(inner.state.__getitem__, slots)]
            inner.origin, middle = branch.node.name, (first + last) // 2
            is_later = selector
            if branch.is_indexed:  # any index out of range chooses the last arm
                is_later = inner.Or(inner.Greater(selector, middle), inner.Less(selector, 0))
            return control.branch(
                inner, is_later, lambda each: choose(each, middle + 1, last), lambda each: choose(each, first, middle)
            )

        results, refs = choose(op, 0, len(branch.arms) - 1), branch.arms[0].sources
        op.state.update(zip(slots, results[len(refs) :], strict=True))
        return dict(zip(refs, results, strict=False))

    def _arm(self, op: Op, arm: Arm, scope: Scope, *, is_certain: bool) -> list[Value]:
        reasons = self.refusals.reasons
        earlier = len(reasons)
        scope = self.region(op, arm.region, scope)
        try:
            sources = arm.sources.values()
            return [
                self._value(op, each, scope) if isinstance(each, Ref) else op.constant(each, np.int32)
                for each in sources
            ]
        except _LeftOutError:
            names = list(reasons)[earlier:]
            if is_certain or not names or any(isinstance(reasons[name][1], UnsupportedError) for name in names):
                raise
            # TensorFlow would fail here too, but only in a run that takes this arm.
            errors = [reasons.pop(name)[1] for name in names]
            raise ModelError(f"Node {names[0]!r} fails: {errors[0]}") from None

    def _loop(self, op: Op, loop: Loop, scope: Scope) -> dict[Ref, Value]:
        initial = self._openers(op, loop, [each.initial for each in loop.variables], scope)
        values = {each.current: value for each, value in zip(loop.variables, initial, strict=True)}
        carried = [each for each in loop.variables if not each.is_fixed]
        slots = handles.changeable(op) if any(node.op in WRITERS for node in _nodes_within(loop)) else []

        def scope_with(changed: Sequence[Value]) -> Scope:
            return scope.new_child(values | {each.current: value for each, value in zip(carried, changed, strict=True)})

        def test(inner: Op, current: Sequence[Value]) -> Value:
            tested = self.region(inner, loop.test, scope_with(current))
            inner.origin = loop.node.name
            return scalar(inner, self._value(inner, Ref(loop.node.name), tested))

        def step(inner: Op, current: Sequence[Value]) -> tuple[Value, list[Value], list[Value]]:
            inner.state.update(zip(slots, current[len(carried) :], strict=True))
            done = self.region(inner, loop.body, scope_with(current[: len(carried)]))
            following = [self._value(inner, each.following, done) for each in carried]
            go = test(inner, following)
            return go, [*following, *(inner.capture(inner.state[slot]) for slot in slots)], []

        starts = [self._value(op, each.initial, scope) for each in carried]
        values.update(zip((each.current for each in carried), starts, strict=True))
        go = test(op, starts)
        if (known := constant_of(go)) is None or known:
            body = control.loop_body(op, [*starts, *(op.capture(op.state[slot]) for slot in slots)], step)
            op.origin = loop.node.name
            are_stacked = [not each.readers.isdisjoint(lists.STACKING_OPS) for each in carried]
            finals = _finals(op, go, body, are_stacked + [False] * len(slots))
            values.update(zip((each.current for each in carried), finals, strict=False))
            op.state.update(zip(slots, finals[len(carried) :], strict=True))
        return {ref: values[each.current] for each in loop.variables for ref in each.exits}


def _finals(op: Op, go: Value, body: control.Body, are_stacked: Sequence[bool]) -> list[Value]:
    """A list that each round writes once, and none reads, is not carried. Its writes are made after the loop."""
    writes = [lists.deferrable_write(body, *each) for each in zip(body.variables, are_stacked, strict=True)]
    carried = [variable for variable, write in zip(body.variables, writes, strict=True) if not write]
    rows = [operand for write in writes if write for operand in write.operands]
    finals, stacks = map(iter, control.loop(op, go, replace(body, variables=carried, rows=rows)))
    return [
        write.apply(op, variable.initial, [next(stacks) for _ in write.operands]) if write else next(finals)
        for variable, write in zip(body.variables, writes, strict=True)
    ]


def _check_lowering(node: Node) -> None:
    if node.op not in LOWERINGS:
        raise UnsupportedError(why_forbidden(node.op) or NEEDS_TENSORFLOW)
    if objection := LOWERINGS[node.op].objection(node):
        raise UnsupportedError(objection)


def _nodes_within(item: Node | Branch | Loop) -> Iterator[Node]:
    if isinstance(item, Node):
        yield item
        return
    for region in [arm.region for arm in item.arms] if isinstance(item, Branch) else [item.test, item.body]:
        for each in region.items:
            yield from _nodes_within(each)
