"""Lower a graph's nodes in order, and go into its branches and loops."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir import control
from graphkiln.ir.values import constant_of
from graphkiln.ops import lists
from graphkiln.ops.operands import scalar
from graphkiln.ops.refusals import Refusals
from graphkiln.ops.registry import LOWERINGS, Op
from graphkiln.tfgraph import Node, Ref
from graphkiln.tfgraph.regions import Arm, Branch, Loop, Region

Scope = ChainMap[Ref, Value]


class _LeftOutError(Exception):
    """A value is missing because of a refusal that is already on record."""


class Walk:
    """Past a refused node, others are still checked as far as can be."""

    def __init__(self) -> None:
        self.refusals = Refusals()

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
        _check(item)
        results = LOWERINGS[item.op](op, item, [self._value(op, ref, scope) for ref in item.inputs])
        return {Ref(item.name, port): value for port, value in enumerate(results)}

    def _value(self, op: Op, ref: Ref, scope: Scope) -> Value:
        if (value := scope.get(ref)) is not None:
            return op.capture(value)
        if ref.node in self.refusals.left_out:
            raise _LeftOutError
        raise UnsupportedError(f"its input {str(ref)!r} is not available")

    def _openers(self, op: Op, item: Branch | Loop, refs: Sequence[Ref], scope: Scope) -> list[Value]:
        """The values that `item` starts from. Without them, the ops within it can still be checked."""
        try:
            return [self._value(op, ref, scope) for ref in refs]
        except _LeftOutError:
            for node in _nodes_within(item):
                try:
                    _check(node)
                except ModelError as error:
                    self.refusals.add(node, error)
            raise

    def _branch(self, op: Op, branch: Branch, scope: Scope) -> dict[Ref, Value]:
        op.origin = branch.node.name
        selector = scalar(op, *self._openers(op, branch, [branch.selector], scope))
        is_known = constant_of(selector) is not None
        for name in branch.ends:
            self.refusals.decided.pop(name, None)

        def choose(inner: Op, first: int, last: int) -> list[Value]:
            if first == last:
                if is_known:
                    self.refusals.decided |= dict.fromkeys(branch.ends, branch.arms[first].roots)
                return self._arm(inner, branch.arms[first], scope, is_certain=is_known)
            inner.origin, middle = branch.node.name, (first + last) // 2
            is_later = selector
            if branch.is_indexed:  # any index out of range chooses the last arm
                is_later = inner.Or(inner.Greater(selector, middle), inner.Less(selector, 0))
            return control.branch(
                inner, is_later, lambda each: choose(each, middle + 1, last), lambda each: choose(each, first, middle)
            )

        return dict(zip(branch.arms[0].sources, choose(op, 0, len(branch.arms) - 1), strict=True))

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

        def scope_with(changed: Sequence[Value]) -> Scope:
            return scope.new_child(values | {each.current: value for each, value in zip(carried, changed, strict=True)})

        def test(inner: Op, current: Sequence[Value]) -> Value:
            tested = self.region(inner, loop.test, scope_with(current))
            inner.origin = loop.node.name
            return scalar(inner, self._value(inner, Ref(loop.node.name), tested))

        def step(inner: Op, current: Sequence[Value]) -> tuple[Value, list[Value], list[Value]]:
            done = self.region(inner, loop.body, scope_with(current))
            following = [self._value(inner, each.following, done) for each in carried]
            return test(inner, following), following, []

        starts = [values[each.current] for each in carried]
        go = test(op, starts)
        if (known := constant_of(go)) is None or known:
            body = control.loop_body(op, starts, step)
            op.origin = loop.node.name
            finals = _finals(op, go, body, [not each.readers.isdisjoint(lists.STACKING_OPS) for each in carried])
            values.update(zip((each.current for each in carried), finals, strict=True))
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


def _check(node: Node) -> None:
    if node.op not in LOWERINGS:
        raise UnsupportedError("this op is not supported")
    if objection := LOWERINGS[node.op].objection(node):
        raise UnsupportedError(objection)


def _nodes_within(item: Node | Branch | Loop) -> Iterator[Node]:
    if isinstance(item, Node):
        yield item
        return
    for region in [arm.region for arm in item.arms] if isinstance(item, Branch) else [item.test, item.body]:
        for each in region.items:
            yield from _nodes_within(each)
