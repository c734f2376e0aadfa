"""What is known of the sizes that a layer is told to give its result."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir.sizes import MOVERS, sizes_of
from graphkiln.ir.values import Dim, operands, set_shape, shape_of


def whole_factor(sizes: Value, index: int, of: Dim) -> int | None:
    """`sizes[index] / of`, if that is the same whole number in every run, as in `tf.shape(x)[1] * 2`."""
    if (elements := sizes_of(sizes)) is None:
        return None
    size = elements[index]
    if isinstance(size, int) and isinstance(of, int):
        return size // of if size > 0 and of > 0 and not size % of else None
    if size == of:
        return 1
    for node in _products_behind(sizes):
        terms = [each for value in (*node.outputs, *operands(node)) if (each := sizes_of(value)) is not None]
        for product, *pair in np.broadcast(*terms) if len(terms) == 3 else ():
            factor = pair[pair[0] == of]
            if product == size and of in pair and isinstance(factor, int) and factor > 0:
                return factor
    return None


def _products_behind(sizes: Value) -> Iterator[Node]:
    pending, seen = [sizes], set()
    while pending:
        if (node := pending.pop().producer()) is None or node in seen:
            continue
        seen.add(node)
        if node.op_type == "Mul":
            yield node
        elif node.op_type in MOVERS:
            pending += operands(node)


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
