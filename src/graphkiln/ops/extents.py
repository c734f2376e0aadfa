"""What is known of the sizes that a layer is told to give its result."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx_ir import Value

from graphkiln.ir.sizes import MOVERS, sizes_of
from graphkiln.ir.values import Dim, operands, set_shape, shape_of


def linear_in(sizes: Value, index: int, base: Dim) -> tuple[int, int] | None:
    """The factor and the offset that make this element of `sizes` from `base` in every run, as in `height * 2 + 1`."""
    if (elements := sizes_of(sizes)) is None:
        return None
    size, factor, offset = elements.flat[index], 1, 0
    if isinstance(size, int):
        return (1, size - base) if isinstance(base, int) else None
    steps = dict(_steps_behind(sizes))
    while size != base:
        if size not in steps:
            return None
        size, times, plus = steps.pop(size)
        factor, offset = factor * times, offset + factor * plus
    return factor, offset


def whole_factor(sizes: Value, index: int, base: Dim) -> int | None:
    """`sizes[index] / base`, if that is the same whole number in every run."""
    factor, offset = linear_in(sizes, index, base) or (0, 0)
    if isinstance(base, int) and base and not offset % base:
        factor, offset = factor + offset // base, 0
    return factor if factor > 0 and not offset else None


def _steps_behind(sizes: Value) -> Iterator[tuple[Dim, tuple[Dim, int, int]]]:
    """Each symbol that is another one times a number plus a number."""
    pending, seen = [sizes], set()
    while pending:
        node = pending.pop().producer()
        if node is None or node in seen or node.op_type not in MOVERS | {"Add", "Mul", "Sub"}:
            continue
        seen.add(node)
        pending += operands(node)
        terms = [each for value in (*node.outputs, *operands(node)) if (each := sizes_of(value)) is not None]
        if node.op_type not in ("Add", "Mul", "Sub") or len(terms) < 3:
            continue
        for result, left, right in np.broadcast(*terms):
            if isinstance(left, int) and node.op_type != "Sub":
                left, right = right, left
            if isinstance(right, int) and result != left:
                yield result, {"Add": (left, 1, right), "Mul": (left, right, 0), "Sub": (left, 1, -right)}[node.op_type]


def shaped(value: Value, shape: Sequence[Dim | None]) -> Value:
    """`value`, with those of these sizes that ONNX's rules could not see."""
    if value.const_value is None:
        found = shape_of(value) or shape
        set_shape(value, [a if isinstance(a, int) or b is None else b for a, b in zip(found, shape, strict=True)])
    return value


def stated_sizes(sizes: Value, count: int) -> list[int | None]:
    """The elements of `sizes` that are the same in every run."""
    elements = sizes_of(sizes)
    return [None] * count if elements is None else [each if isinstance(each, int) else None for each in elements.flat]
