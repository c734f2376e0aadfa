"""Sparse tensors, each as three arrays: indices, values and shape. These ops move their values."""

import math
from collections.abc import Sequence

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import check_size, filled, items, scalar

Arrays = tuple[np.ndarray, ...]


def check_sparse(indices: np.ndarray, values: np.ndarray | None, shape: np.ndarray | Sequence[int]) -> None:
    if indices.shape[1:] != np.shape(shape) or (values is not None and values.shape != indices.shape[:1]):
        count = "" if values is None else f", {values.size} values"
        sizes = np.asarray(shape).tolist()
        raise InputError(f"indices of shape {list(indices.shape)}{count} and the shape {sizes} are no sparse tensor")
    outside = (indices < 0) | (indices >= shape)
    if np.count_nonzero(outside):
        index = indices[outside.any(1)][0].tolist()
        raise InputError(f"the index {index} is out of range for the shape {np.asarray(shape).tolist()}")


def check_order(indices: np.ndarray, shape: np.ndarray | Sequence[int]) -> None:
    flat = flattened(indices, shape)
    for row in np.flatnonzero(flat[1:] <= flat[:-1]):
        raise InputError(f"the index {indices[row + 1].tolist()} is repeated or out of order")


def flattened(indices: np.ndarray, shape: np.ndarray | Sequence[int]) -> np.ndarray:
    """Each index as one number, in row-major order."""
    sizes = np.asarray(shape).tolist()
    return indices @ np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], np.int64)


def order_of(indices: np.ndarray) -> np.ndarray:
    return np.lexsort(indices.T[::-1])


@computes("SparseToDense")
def to_dense(
    indices: np.ndarray, shape: np.ndarray, values: np.ndarray, default: np.ndarray, *, validate: int
) -> np.ndarray:
    indices = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    check_sparse(indices, values if values.ndim else None, shape)
    dense, flat = filled(items(shape), default.reshape(())), flattened(indices, shape)
    if validate and np.count_nonzero(flat[1:] <= flat[:-1]):
        check_order(indices, shape)
    dense.reshape(-1)[flat] = values
    return dense


@computes("PadRows")
def pad_rows(
    indices: np.ndarray, values: np.ndarray, shape: np.ndarray, default: np.ndarray, *, width: int
) -> np.ndarray:
    """SparseToDense, for a matrix whose rows are known to be in order and to have no gaps."""
    count, longest = shape.tolist()
    if longest > width:
        check_sparse(indices, values, [count, width])
    if len(values) == count * width:
        return values.reshape(count, width).copy()
    dense = filled([count, width], default.reshape(()))
    dense[indices[:, 0], indices[:, 1]] = values
    return dense


@computes("SparseReshape")
def reshape(indices: np.ndarray, shape: np.ndarray, target: np.ndarray) -> Arrays:
    sizes, total = items(target), math.prod(items(shape))
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = total // max(-math.prod(sizes), 1)
    if math.prod(sizes) != total or min(sizes, default=0) < 0:
        raise InputError(f"a sparse tensor of shape {items(shape)} cannot take the shape {items(target)}")
    if sizes == items(shape):
        return indices, shape
    flat, moved = flattened(indices, shape), np.zeros((len(indices), len(sizes)), np.int64)
    for axis in reversed(range(len(sizes))):
        flat, moved[:, axis] = np.divmod(flat, sizes[axis] or 1) if axis else (flat, flat)
    return moved, np.array(sizes)


@computes("FillEmptyRows")
def fill_empty_rows(indices: np.ndarray, values: np.ndarray, shape: np.ndarray, default: np.ndarray) -> Arrays:
    """Also gives which rows were empty, and where each old value went. `indices` may be row ids alone."""
    rows, (count,) = indices if indices.ndim == 1 else indices[:, 0], check_size(items(shape)[:1])
    check_sparse(rows[:, None], values, [count])
    is_empty = np.bincount(rows, minlength=count) == 0
    (empty,) = is_empty.nonzero()
    if not empty.size and not np.count_nonzero(rows[1:] < rows[:-1]):
        return indices, values, is_empty, np.arange(len(rows))
    added = np.zeros((len(empty), *indices.shape[1:]), np.int64)
    (added if added.ndim == 1 else added[:, 0])[:] = empty
    order = np.argsort(np.concatenate([rows, empty]), kind="stable")
    all_values = np.concatenate([values, default.reshape(1).repeat(len(empty))])
    return np.concatenate([indices, added])[order], all_values[order], is_empty, order.argsort()[: len(rows)]


@computes("SparseReorder")
def reorder(indices: np.ndarray, values: np.ndarray, shape: np.ndarray) -> Arrays:
    order = order_of(indices)
    return indices[order], values[order]


@computes("SparseConcat")
def concat(*operands: np.ndarray, axis: int) -> Arrays:
    """Takes all indices, then all values, then all shapes."""
    count = len(operands) // 3
    shapes = np.stack(operands[2 * count :])
    others = np.delete(shapes, axis, 1)
    if (others != others[0]).any():
        raise InputError(f"sparse tensors of shapes {shapes.tolist()} cannot be joined along axis {axis}")
    offsets = np.zeros_like(shapes)
    offsets[1:, axis] = shapes[:-1, axis].cumsum()
    indices = np.concatenate([each + offset for each, offset in zip(operands[:count], offsets, strict=True)])
    shape = shapes[-1] + offsets[-1]
    return *reorder(indices, np.concatenate(operands[count : 2 * count]), shape), shape


@computes("SparseSlice")
def slice_of(indices: np.ndarray, values: np.ndarray, shape: np.ndarray, start: np.ndarray, size: np.ndarray) -> Arrays:
    if start.shape != shape.shape or size.shape != shape.shape or (size < 0).any():
        raise InputError(f"the slice at {items(start)} of size {items(size)} does not fit the shape {items(shape)}")
    moved = indices - start
    inside = ((moved >= 0) & (moved < size)).all(1)
    return moved[inside], values[inside], np.minimum(size, shape - start).clip(0)


@computes("SparseSplit")
def split(along: np.ndarray, indices: np.ndarray, values: np.ndarray, shape: np.ndarray, *, count: int) -> Arrays:
    axis = scalar(along, "axis")
    if not 1 <= count <= shape[axis]:
        raise InputError(f"a size of {shape[axis]} cannot be split into {count}")
    (least, longer), parts = divmod(shape[axis], count), []
    start, size = np.zeros_like(shape), shape.copy()
    for part in range(count):
        size[axis] = least + (part < longer)
        parts.append(slice_of(indices, values, shape, start, size))
        start[axis] += size[axis]
    return tuple(part[member] for member in range(3) for part in parts)
