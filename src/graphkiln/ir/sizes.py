"""Follow sizes through the small integer tensors that graphs compute shapes with.

`Shape(x)[3]` is a constant even where `x` has a free batch size, and `Reshape(x, [Shape(x)[0], -1])` keeps
that batch size. ONNX's rules see neither, because they look at one node at a time.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import groups
from graphkiln.ir.values import Dim, attributes, constant_of, dtype_of, fresh_name, operands, shape_of, static_shape

_SIZES = "sizes"
_LONGEST = 64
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


def follow(node: Node) -> np.ndarray | None:
    """Record the sizes in `node`'s output. Where all of them are known, give it as a constant."""
    output, sizes = node.outputs[0], _moved_sizes(node)
    if sizes is None:
        return None
    output.meta[_SIZES] = sizes = np.asarray(sizes, object)
    return np.array(sizes, np.int64).astype(dtype_of(output)) if all(isinstance(s, int) for s in sizes.flat) else None


def _moved_sizes(node: Node) -> np.ndarray | None:
    inputs, attrs = operands(node), attributes(node)
    if node.op_type == "Shape":
        shape = shape_of(inputs[0])
        return None if shape is None else np.array(shape[attrs.get("start") : attrs.get("end")], object)
    if node.op_type not in _MOVERS or sizes_of(node.outputs[0]) is None:
        return None
    sizes = [sizes_of(value) for value in inputs]
    selectors = inputs[1:] if node.op_type in ("Gather", "Slice") else []
    if any(each is None for each in sizes) or any(constant_of(value) is None for value in selectors):
        return None
    return _MOVERS[node.op_type](node, *sizes)


def _slice(node: Node, sizes: np.ndarray, starts: np.ndarray, ends: np.ndarray, *rest: np.ndarray) -> np.ndarray | None:
    forward_vector = sizes.ndim == 1 and (len(rest) < 2 or rest[1][0] == 1)
    return sizes[starts[0] : ends[0]] if forward_vector else None


def _gather(node: Node, sizes: np.ndarray, indices: np.ndarray) -> np.ndarray | None:
    inside = sizes.ndim == 1 and all(-len(sizes) <= index < len(sizes) for index in indices.flat)
    return sizes[indices.astype(np.int64)] if inside else None


_MOVERS: dict[str, Callable[..., np.ndarray | None]] = {
    **dict.fromkeys(groups.RESHAPES, lambda node, sizes, *_: sizes.reshape(static_shape(node.outputs[0]))),
    "Cast": lambda node, sizes: sizes if dtype_of(node.outputs[0]).itemsize >= 4 else None,
    "Concat": lambda node, *parts: np.concatenate(parts, attributes(node)["axis"]),
    "Gather": _gather,
    "Slice": _slice,
}
MOVERS = frozenset(_MOVERS)


def shape_from_sizes(node: Node) -> Sequence[Dim | None] | None:
    """The output shape of an op that takes it as an operand, as far as that operand is known."""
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
        return None if shape is None else _broadcast(shape, list(sizes))
    if not attributes(node).get("allowzero"):
        return None
    rest = [size for size in sizes if size != -1]
    return [_quotient(shape, rest) if size == -1 else None if _may_be_free(size) else size for size in sizes]


def _may_be_free(size: Dim) -> bool:
    return isinstance(size, str) and size.startswith(_COMPUTED)


def _broadcast(first: Sequence[Dim], second: Sequence[Dim]) -> list[Dim | None]:
    rank = max(len(first), len(second))
    pairs = zip(*([1] * (rank - len(shape)) + list(shape) for shape in (first, second)), strict=True)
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
