"""Einsum, as the transposes, reshapes and matrix product that every back end runs well."""

from collections.abc import Sequence

from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir.values import assume_rank, rank_of
from graphkiln.ops.operands import count_of, positions, size_along, vector
from graphkiln.ops.registry import Op, lowers

Labels = Sequence[str | int]
"""A letter for each axis. The axes of an ellipsis are numbered from its end, which is how they broadcast."""


@lowers("Einsum")
def einsum(op: Op, *inputs: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow or len(terms) != len(inputs) or len(inputs) > 2:
        raise ModelError(f"its equation {equation!r} does not fit its {len(inputs)} inputs")
    spans = [rank_of(x) - len(term) + 3 if "..." in term else 0 for x, term in zip(inputs, terms, strict=True)]
    labels, wanted = list(map(_labels, terms, spans)), _labels(right, max(spans))
    if min(spans) < 0 or not set(wanted) <= set().union(*labels) or (max(spans) and "..." not in right):
        raise ModelError(f"its equation {equation!r} does not fit the ranks of its inputs")

    operands = []
    for index, (x, own) in enumerate(zip(inputs, labels, strict=True)):
        assume_rank(x, len(own))
        needed = set(wanted).union(*labels[:index], *labels[index + 1 :])
        operands.append(_summed(op, *_diagonal(op, x, own), needed))
    result, have = _product(op, *operands[0], *operands[1], wanted) if len(operands) == 2 else operands[0]
    return _arranged(op, *_spread(op, result, have, wanted), wanted)


def _labels(term: str, span: int) -> Labels:
    before, dots, after = term.partition("...")
    return [*before, *(range(-span, 0) if dots else ()), *after]


def _arranged(op: Op, x: Value, have: Labels, wanted: Labels) -> Value:
    unused = list(range(len(have)))
    order = [unused.pop([have[axis] for axis in unused].index(label)) for label in wanted]
    return op.Transpose(x, perm=order) if order else x


def _diagonal(op: Op, x: Value, labels: Labels) -> tuple[Value, Labels]:
    """Only the elements whose indices agree wherever a label repeats."""
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        rest = list(labels)
        rest.remove(repeated), rest.remove(repeated)  # type: ignore[func-returns-value]
        x = _arranged(op, x, labels, [repeated, repeated, *rest])
        steps = op.Unsqueeze(positions(op, op.Max(size_along(op, x, 0), size_along(op, x, 1))), [1])
        x, labels = op.GatherND(x, op.Concat(steps, steps, axis=1)), [repeated, *rest]
    return x, labels


def _spread(op: Op, x: Value, labels: Labels, wanted: Labels) -> tuple[Value, Labels]:
    """The reverse: a label that the result repeats puts `x` on a diagonal, among zeros."""
    while repeated := next((label for label in wanted if wanted.count(label) > labels.count(label)), None):
        axis = labels.index(repeated)
        steps = positions(op, size_along(op, x, axis))
        rows = op.Unsqueeze(steps, list(range(1, len(labels) - axis + 1)))
        x, labels = op.Where(op.Equal(rows, steps), op.Unsqueeze(x, [-1]), 0), [*labels, repeated]
    return x, labels


def _summed(op: Op, x: Value, labels: Labels, needed: set[str | int]) -> tuple[Value, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return op.ReduceSum(x, axes, keepdims=0) if axes else x, [label for label in labels if label in needed]


def _product(op: Op, a: Value, of_a: Labels, b: Value, of_b: Labels, wanted: Labels) -> tuple[Value, Labels]:
    batch = [label for label in of_a if label in of_b and label in wanted]
    inner = [label for label in of_a if label in of_b and label not in wanted]
    rows, columns = [label for label in of_a if label not in of_b], [label for label in of_b if label not in of_a]
    # Against a plain matrix, MatMul takes any number of row axes as they are.
    row_groups = [[label] for label in batch + rows] if rows and not batch else [*([label] for label in batch), rows]
    product = op.MatMul(
        _grouped(op, a, of_a, [*row_groups, inner]),
        _grouped(op, b, of_b, [*([label] for label in batch), inner, columns]),
    )
    if len(columns) != 1 or len(row_groups[-1]) != 1:
        sizes = [size_along(op, a, of_a.index(label)) for label in rows]
        sizes += [size_along(op, b, of_b.index(label)) for label in columns]
        product = op.reshape(product, vector(op, op.Shape(product, end=len(batch)), *sizes))
    return product, batch + rows + columns


def _grouped(op: Op, x: Value, labels: Labels, groups: Sequence[Labels]) -> Value:
    """`x` with one axis for each group of labels."""
    arranged = _arranged(op, x, labels, [label for group in groups for label in group])
    if all(len(group) == 1 for group in groups):
        return arranged
    sizes = (vector(op, *(size_along(op, x, labels.index(label)) for label in group)) for group in groups)
    return op.reshape(arranged, vector(op, *(count_of(op, each) for each in sizes)))
