"""Find a loop's counters, and from them how many rounds it runs. A map's result then keeps its input's batch size."""

from collections.abc import Callable, Collection

from onnx_ir import Node, Value

from graphkiln.ir.bodies import CONTROL, LOOP, bodies, carried_count, results_of
from graphkiln.ir.sizes import holds_only_sizes, sizes_of
from graphkiln.ir.values import Dim, constant_of, fresh_name, made_by, operands, shape_of


def is_counter(initial: Value, current: Value, following: Value) -> bool:
    """Whether a variable is 0 in the first round, 1 in the second, and so on."""
    step = made_by(following, "Add")
    return _equals(initial, 0) and step is not None and step.inputs[0] is current and _equals(operands(step)[1], 1)


def round_count(go: Value, go_on: Value, next_counts: Collection[Value]) -> Dim:
    """`go` starts the loop, and `go_on` ends each round. A count that cannot be told is a new symbol."""
    first, later = _limits(go, lambda count: _equals(count, 0)), _limits(go_on, next_counts.__contains__)
    if later and first == later and len(later) == 1:
        return later.pop()
    numbers = [limit for limit in later or () if isinstance(limit, int)]
    return max(min(numbers), 1) if first == set() and numbers and later == set(numbers) else fresh_name("n")


def counters(loop: Node) -> dict[Value, Value]:
    """The inputs of a finished loop's body that are counters, each with its next value."""
    body = bodies(loop)["body"]
    variables = list(zip(operands(loop)[1:], body.inputs, results_of(body)[1:], strict=False))[: carried_count(loop)]
    return {current: following for first, current, following in variables if is_counter(first, current, following)}


def fixed_rounds(node: Node) -> int | None:
    """If it is a loop that runs the same number of rounds in every call."""
    if (node.domain, node.op_type) != (CONTROL, LOOP):
        return None
    rounds = round_count(operands(node)[0], results_of(bodies(node)["body"])[0], list(counters(node).values()))
    return rounds if isinstance(rounds, int) else None


def count_limits(loop: Node) -> list[Value] | None:
    """If it goes on for just as long as its count is below some constants and captured values, those."""
    body = bodies(loop)["body"]
    limits = _compared(results_of(body)[0], list(counters(loop).values()).__contains__) or ()
    are_steady = (constant_of(each) is not None or each in body.inputs[carried_count(loop) :] for each in limits)
    return list(limits) if limits and all(are_steady) and all(shape_of(each) == () for each in limits) else None


def _limits(go: Value, is_count: Callable[[Value], bool]) -> set[Dim] | None:
    """As `_compared`, if they are all sizes."""
    if (limits := _compared(go, is_count)) is None:
        return None
    found = [sizes for limit in limits if holds_only_sizes(limit) and (sizes := sizes_of(limit)) is not None]
    return {sizes.item() for sizes in found} if len(found) == len(limits) else None


def _compared(go: Value, is_count: Callable[[Value], bool]) -> list[Value] | None:
    """What the count must be below, if that is all there is to `go`."""
    if (known := constant_of(go)) is not None:
        return [] if known else None
    if node := made_by(go, "And"):
        first, second = (_compared(each, is_count) for each in operands(node))
        return None if first is None or second is None else first + second
    node = made_by(go, "Less")
    return operands(node)[1:] if node and is_count(operands(node)[0]) else None


def _equals(value: Value, number: int) -> bool:
    """A narrower integer might wrap around."""
    known = constant_of(value)
    return known is not None and shape_of(value) == () and known.dtype in ("int32", "int64") and bool(known == number)
