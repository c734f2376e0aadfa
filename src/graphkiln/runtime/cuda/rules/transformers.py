"""Recognise attention and GELU, in whichever spelling."""

import math
from collections.abc import Iterator

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder, groups
from graphkiln.ir.values import attributes, constant_of, dtype_of, is_float, made_by, operands
from graphkiln.rewrite.driver import only_use, rule
from graphkiln.runtime.cuda.fusion.fuser import DOMAIN
from graphkiln.runtime.cuda.geometry import fixed_shape
from graphkiln.runtime.cuda.kernels.attention import SCORE_OPS, WIDEST_HEAD
from graphkiln.runtime.cuda.kernels.types import is_floating

_MOST_STEPS = 12  # between the two products and the softmax

_Path = list[tuple[Node, int]]
"""Nodes from the last to the first, each with the place of the operand that the path goes on through."""


@rule("MatMul")
def attention(op: Builder, node: Node) -> Value | None:
    weights, value = operands(node)
    after, softmax = next(_paths_to(weights, "Softmax", ()), ([], None))
    if not softmax or len(shape := fixed_shape(softmax.outputs[0])) < 2:
        return None
    before, product = next(_paths_to(operands(softmax)[0], "MatMul", SCORE_OPS), ([], None))
    if not product or attributes(softmax).get("axis", -1) % len(shape) != len(shape) - 1:
        return None
    query, key = operands(product)
    if min(len(fixed_shape(each)) for each in (query, key, value)) < 2 or dtype_of(query) != dtype_of(value):
        return None
    if max(fixed_shape(query)[-1], fixed_shape(value)[-1]) > WIDEST_HEAD:
        return None
    if fixed_shape(node.outputs[0])[:-1] != fixed_shape(weights)[:-1]:
        return None
    # Heads may be folded into the batch and out again on the way. The finest of those shapes serves for all.
    heads = max((fixed_shape(each.outputs[0])[:-2] for each in (product, *(n for n, _ in before + after))), key=len)

    def per_head(x: Value, at: Node) -> Value:
        own, matrix = fixed_shape(at.outputs[0])[:-2], (1, 1, *fixed_shape(x))[-2:]
        return x if own == heads else op.reshape(op.Expand(x, [*own, *matrix]), [*heads, *matrix])

    steps = [(each, place) for each, place in reversed(before) if each.op_type in SCORE_OPS]
    masks = [per_head(x, each) for each, place in steps for index, x in enumerate(operands(each)) if index != place]
    [result] = op.emit(
        "Attention",
        [per_head(query, product), per_head(key, product), per_head(value, node), *masks],
        {"steps": " ".join(f"{each.op_type}:{place}" for each, place in steps)},
        types=[(dtype_of(value), (*heads, *fixed_shape(node.outputs[0])[-2:]))],
        domain=DOMAIN,
    )
    return op.reshape(result, list(fixed_shape(node.outputs[0])))


def _paths_to(
    x: Value, op_type: str, through: tuple[str, ...], steps: int = _MOST_STEPS
) -> Iterator[tuple[_Path, Node]]:
    node = x.producer()
    if not node or not only_use(x) or not steps or not is_floating(dtype_of(x)):
        return
    if node.op_type == op_type:
        yield [], node
    elif node.op_type in ("Cast", *groups.RESHAPES, *through):
        for place, source in enumerate(operands(node)):
            kept = slice(-2, None) if node.op_type in groups.RESHAPES else slice(None)
            if fixed_shape(source)[kept] == fixed_shape(x)[kept] and operands(node).count(source) == 1:
                for path, end in _paths_to(source, op_type, through, steps - 1):
                    yield [(node, place), *path], end


@rule("Pow")
def small_power(op: Builder, node: Node) -> Value | None:
    x, exponent = operands(node)
    if (power := _scalar(exponent)) not in (2, 3) or fixed_shape(x) != fixed_shape(node.outputs[0]):
        return None
    return op.Mul(x, x) if power == 2 else op.Mul(op.Mul(x, x), x)


@rule("Mul")
def gelu(op: Builder, node: Node) -> Value | None:
    """0.5 * x * (1 + erf(x / sqrt(2))), or the same with its tanh approximation, in any order of the factors."""
    scale, factors = _factors(node.outputs[0])
    if len(factors) != 2 or not math.isclose(scale, 0.5, rel_tol=1e-6):
        return None
    for x, gate in (factors, factors[::-1]):
        terms = operands(total) if (total := made_by(gate, "Add")) and fixed_shape(gate) == fixed_shape(x) else []
        for one, curve in zip(terms, terms[::-1], strict=True):
            if _scalar(one) == 1 and (function := made_by(curve, "Erf", "Tanh")):
                found = _polynomial(operands(function)[0], x)
                wanted = {1: 0.5**0.5} if function.op_type == "Erf" else {1: 0.7978845608, 3: 0.0356774081}
                if found.keys() == wanted.keys() and all(
                    math.isclose(found[k], wanted[k], rel_tol=1e-6) for k in found
                ):
                    return op.Gelu(x, approximate="none" if function.op_type == "Erf" else "tanh")
    return None


def _scalar(value: Value) -> float | None:
    array = constant_of(value)
    return float(array) if array is not None and array.ndim == 0 and is_float(value) else None


def _factors(value: Value, depth: int = 4) -> tuple[float, list[Value]]:
    if (number := _scalar(value)) is not None:
        return number, []
    if depth and (node := made_by(value, "Mul", "Div")):
        (a, first), (b, second) = (_factors(each, depth - 1) for each in operands(node))
        if node.op_type == "Mul":
            return a * b, first + second
        if b and not second:
            return a / b, first
    return 1, [value]


def _polynomial(value: Value, x: Value, depth: int = 6) -> dict[int, float]:
    """The coefficient of each power of `x`. They are NaN if `value` is something else."""
    if value is x or (number := _scalar(value)) is not None:
        return {1: 1} if value is x else {0: number or 0}
    if not depth or not (node := made_by(value, "Add", "Div", "Mul")):
        return {0: np.nan}
    a, b = (_polynomial(each, x, depth - 1) for each in operands(node))
    if node.op_type == "Add":
        return {power: a.get(power, 0) + b.get(power, 0) for power in a | b}
    if node.op_type == "Div":
        b = {0: 1 / b[0] if b.keys() == {0} and b[0] else np.nan}
    return {k: sum(a[i] * b.get(k - i, 0) for i in a) for k in {i + j for i in a for j in b}}


RULES = (attention, gelu, small_power)
