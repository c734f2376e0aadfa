"""Follow sizes through the small integer tensors that graphs compute shapes with.

`Shape(x)[3]` is a constant even where `x` has a free batch size, and `Reshape(x, [Shape(x)[0], -1])` keeps
that batch size. ONNX's rules see neither, because they look at one node at a time.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import groups
from graphkiln.ir.values import (
    Dim,
    attributes,
    constant_of,
    dtype_of,
    fresh_name,
    operands,
    optional_operand,
    shape_of,
    static_shape,
)

_SIZES = "sizes"
_LONGEST = 64
_LARGEST = 2**30
_COMPUTED = "computed"  # marks the symbol of a number that is not known to be a size, and so may be -1


def sizes_of(value: Value) -> np.ndarray | None:
    """The elements of a small integer tensor, each an int or a symbol."""
    shape = static_shape(value)
    if shape is None or math.prod(shape) > _LONGEST or value.dtype is None or dtype_of(value).kind != "i":
        return None
    if (array := constant_of(value)) is not None:
        return array.astype(object)
    if _SIZES not in value.meta:
        value.meta[_SIZES] = np.array([fresh_name(_COMPUTED) for _ in range(math.prod(shape))], object).reshape(shape)
    return value.meta[_SIZES]


def state_sizes(value: Value, sizes: Sequence[Dim]) -> None:
    """Record what a vector of sizes from a host op is known to hold."""
    value.meta[_SIZES] = np.array(sizes, object)


def holds_only_sizes(value: Value) -> bool:
    """Whether every element is known to be a tensor's size, or a number that could be one."""
    sizes = sizes_of(value)
    return sizes is not None and all(
        abs(size) < _LARGEST if isinstance(size, int) else not _may_be_free(size) for size in sizes.flat
    )


def follow(node: Node) -> np.ndarray | None:
    """Record the sizes in `node`'s output. Where all of them are known, give it as a constant."""
    output, sizes = node.outputs[0], _moved_sizes(node)
    if sizes is None:
        return None
    output.meta[_SIZES] = sizes = np.asarray(sizes, object)
    if _is_guard(node) or not all(isinstance(size, int) for size in sizes.flat):
        return None
    return np.array(sizes, np.int64).astype(dtype_of(output))


def _is_guard(node: Node) -> bool:
    """A choice among one row gives that row or fails, and must stay so that it can."""
    if node.op_type != "Gather" or attributes(node).get("axis", 0):
        return False
    table, index = operands(node)
    return (shape_of(table) or ())[:1] == (1,) and shape_of(index) == () and constant_of(index) is None


def _moved_sizes(node: Node) -> np.ndarray | None:
    inputs, attrs = operands(node), attributes(node)
    if node.op_type == "Shape":
        shape = shape_of(inputs[0])
        return None if shape is None else np.array(shape[attrs.get("start") : attrs.get("end")], object)
    if node.op_type not in _MOVERS or sizes_of(node.outputs[0]) is None:
        return None
    sizes = [sizes_of(value) for value in inputs]
    if _is_guard(node):
        return None if sizes[0] is None else sizes[0][0]
    selectors = inputs[1:] if node.op_type in ("Gather", "Slice") else []
    if any(each is None for each in sizes) or any(constant_of(value) is None for value in selectors):
        return None
    return _MOVERS[node.op_type](node, *sizes)


def _slice(node: Node, sizes: np.ndarray, starts: np.ndarray, ends: np.ndarray, *rest: np.ndarray) -> np.ndarray | None:
    spans = [slice(None)] * sizes.ndim
    for at, axis in enumerate(rest[0] if rest else range(len(starts))):
        spans[axis] = slice(starts[at], ends[at], rest[1][at] if len(rest) > 1 else 1)
    moved = sizes[tuple(spans)]
    return moved if moved.shape == static_shape(node.outputs[0]) else None


def _arithmetic(function: Callable[[int, int], int], neutral: int, commutes: bool = True) -> Callable[..., np.ndarray]:
    def combine(a: Dim, b: Dim) -> Dim:
        if isinstance(a, int) and isinstance(b, int) and max(abs(a), abs(b), abs(function(a, b))) < _LARGEST:
            return function(a, b)
        return a if b == neutral else b if a == neutral and commutes else fresh_name(_COMPUTED)

    return lambda node, a, b: np.asarray(np.frompyfunc(combine, 2, 1)(a, b), object)


def _gather(node: Node, sizes: np.ndarray, indices: np.ndarray) -> np.ndarray | None:
    inside = sizes.ndim == 1 and all(-len(sizes) <= index < len(sizes) for index in indices.flat)
    return sizes[indices.astype(np.int64)] if inside else None


_MOVERS: dict[str, Callable[..., np.ndarray | None]] = {
    **dict.fromkeys(groups.RESHAPES, lambda node, sizes, *_: sizes.reshape(static_shape(node.outputs[0]))),
    "Cast": lambda node, sizes: sizes if dtype_of(node.outputs[0]).itemsize >= 4 else None,
    "Concat": lambda node, *parts: np.concatenate(parts, attributes(node)["axis"]),
    "Gather": _gather,
    "Slice": _slice,
    "Transpose": lambda node, sizes: sizes.transpose(attributes(node).get("perm")),
    "Add": _arithmetic(operator.add, 0),
    "Mul": _arithmetic(operator.mul, 1),
    "Sub": _arithmetic(operator.sub, 0, commutes=False),
}
MOVERS = frozenset(_MOVERS)


def shape_from_sizes(node: Node) -> Sequence[Dim | None] | None:
    """The output shape of an op that takes it as an operand, as far as that operand is known."""
    if node.op_type in _PARTLY_KNOWN and any(constant_of(value) is None for value in operands(node)[1:]):
        shape = shape_of(operands(node)[0])
        return None if shape is None else _PARTLY_KNOWN[node.op_type](node, list(shape))
    if node.op_type not in ("ConstantOfShape", "Expand", "Reshape"):
        return None
    *data, target = operands(node)
    sizes = sizes_of(target)
    if sizes is None or sizes.ndim != 1:
        return None
    if not data:
        return list(sizes)
    shape = shape_of(data[0])
    if node.op_type == "Expand":
        return None if shape is None else broadcast(shape, list(sizes))
    if not attributes(node).get("allowzero"):
        return None
    rest = [size for size in sizes if size != -1]
    return [_quotient(shape, rest) if size == -1 else None if _may_be_free(size) else size for size in sizes]


def _sliced_shape(node: Node, shape: list[Dim]) -> list[Dim | None] | None:
    axes = constant_of(optional_operand(node, 3))
    return None if axes is None else _without_sizes(shape, axes.tolist())


def _without_sizes(shape: list[Dim], axes: Sequence[int]) -> list[Dim | None]:
    return [None if axis in axes or axis - len(shape) in axes else size for axis, size in enumerate(shape)]


def _padded_shape(node: Node, shape: list[Dim]) -> list[Dim | None] | None:
    pads = sizes_of(operands(node)[1])
    if pads is None or pads.shape != (2 * len(shape),) or optional_operand(node, 3):
        return None
    return [
        size if sizes == (0, 0) else sum(sizes, size) if all(isinstance(n, int) for n in (size, *sizes)) else None  # type: ignore[arg-type]
        for size, sizes in zip(shape, map(tuple, pads.reshape(2, -1).T), strict=True)
    ]


def _tiled_shape(node: Node, shape: list[Dim]) -> list[Dim | None] | None:
    repeats = sizes_of(operands(node)[1])
    if repeats is None or repeats.shape != (len(shape),):
        return None
    return [
        a if b == 1 else b if a == 1 else a * b if isinstance(a, int) and isinstance(b, int) else None
        for a, b in zip(shape, repeats, strict=True)
    ]


def _range_shape(node: Node, shape: list[Dim]) -> list[Dim | None] | None:
    start, limit, delta = operands(node)
    sizes = sizes_of(limit) if holds_only_sizes(limit) else None
    return list(sizes.flat) if sizes is not None and constant_of(start) == 0 and constant_of(delta) == 1 else None


# ONNX forgets every size of these once any operand is not a constant.
_PARTLY_KNOWN: dict[str, Callable[[Node, list[Dim]], list[Dim | None] | None]] = {
    "Pad": _padded_shape,
    "Range": _range_shape,
    "Slice": _sliced_shape,
    "Split": lambda node, shape: _without_sizes(shape, [attributes(node).get("axis", 0)]),
    "Tile": _tiled_shape,
    "TopK": lambda node, shape: _without_sizes(shape, [attributes(node).get("axis", -1)]),
}


def _may_be_free(size: Dim) -> bool:
    return isinstance(size, str) and size.startswith(_COMPUTED)


def broadcast(first: Sequence[Dim], second: Sequence[Dim]) -> list[Dim | None]:
    rank = max(len(first), len(second))
    pairs = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in (first, second)), strict=True)
    return [
        b if a in (1, b) else a if b == 1 or isinstance(a, int) else b if isinstance(b, int) else None for a, b in pairs
    ]


def _quotient(whole: Sequence[Dim] | None, part: Sequence[Dim]) -> Dim | None:
    """The size that `part` lacks to hold as many elements as `whole`."""
    if whole is None:
        return None
    symbols = Counter(dim for dim in whole if isinstance(dim, str))
    symbols.subtract(dim for dim in part if isinstance(dim, str))
    total, known = (math.prod(dim for dim in dims if isinstance(dim, int)) for dims in (whole, part))
    if known <= 0 or total % known or min(symbols.values(), default=0) < 0:
        return None
    left = list(symbols.elements())
    if not left:
        return total // known
    return left[0] if len(left) == 1 and total == known else None
