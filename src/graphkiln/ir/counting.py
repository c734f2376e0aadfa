"""Find a loop's counters, and from them how many rounds it runs. A map's result then keeps its input's batch size."""

from collections.abc import Callable, Collection

from onnx_ir import Node, Value

from graphkiln.ir.bodies import CONTROL, LOOP, bodies, carried_count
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
    variables = list(zip(operands(loop)[1:], body.inputs, _results(loop)[1:], strict=False))[: carried_count(loop)]
    return {current: following for first, current, following in variables if is_counter(first, current, following)}


def fixed_rounds(node: Node) -> int | None:
    """If it is a loop that runs the same number of rounds in every call."""
    if (node.domain, node.op_type) != (CONTROL, LOOP):
        return None
    rounds = round_count(operands(node)[0], _results(node)[0], list(counters(node).values()))
    return rounds if isinstance(rounds, int) else None


def _results(loop: Node) -> list[Value]:
    """Each output of a graph is a copy."""
    ends = (value.producer() for value in bodies(loop)["body"].outputs)
    return [operands(end)[0] for end in ends if end]


def _limits(go: Value, is_count: Callable[[Value], bool]) -> set[Dim] | None:
    """The sizes that the count must be below, if that is all there is to `go`."""
    if (known := constant_of(go)) is not None:
        return set() if known else None
    if node := made_by(go, "And"):
        first, second = (_limits(each, is_count) for each in operands(node))
        return None if first is None or second is None else first | second
    if node := made_by(go, "Less"):
        count, limit = operands(node)
        if is_count(count) and holds_only_sizes(limit) and (sizes := sizes_of(limit)) is not None:
            return {sizes.item()}
    return None


def _equals(value: Value, number: int) -> bool:
    """A narrower integer might wrap around."""
    known = constant_of(value)
    return known is not None and shape_of(value) == () and known.dtype in ("int32", "int64") and bool(known == number)
