"""See through what `safe_embedding_lookup_sparse` wraps around a lookup, as every feature column does.

It fills the empty rows with a default id, and looks each distinct id up once. Both cost far more than the lookup.
"""

from dataclasses import dataclass

import numpy as np
from onnx_ir import DataType, Value

from graphkiln.ir.faults import Fault
from graphkiln.ir.sizes import holds_only_sizes
from graphkiln.ir.values import attributes, constant_of, made_by, operands, shape_of
from graphkiln.ops.operands import part, unwrapped
from graphkiln.ops.registry import Op

_FIRST_COLUMN = [[0], [1], [1], [1]]  # as the starts, ends, axes and steps of a slice


@dataclass(frozen=True)
class Bags:
    """The ids of a sparse matrix, before its empty rows are filled."""

    ids: Value
    rows: Value
    count: Value
    """Of rows, as a vector."""
    default: np.ndarray

    def empty(self, op: Op) -> Value:
        """Whether each row is."""
        return op.ScatterElements(op.Expand(np.True_, self.count), self.rows, op.Expand(np.False_, op.Shape(self.rows)))


def bags_in(op: Op, indices: Value, values: Value, shape: Value, default: Value) -> Bags | None:
    """From the operands of SparseFillEmptyRows. A count of rows that is data is left to the host, which limits it."""
    known, ranks = constant_of(default), [len(shape_of(each) or ()) for each in (indices, shape)]
    if known is None or ranks != [2, 1] or not holds_only_sizes(count := part(op, shape, 0, 1)):
        return None
    return Bags(values, unwrapped(op, op.Gather(indices, np.int64(0), axis=1)), count, known)


def before_filling(op: Op, table: Value, ids: Value, segments: Value) -> Bags | None:
    """The bags, if `ids` and `segments` are the values and the rows of a matrix whose empty rows were filled."""
    fill, column = made_by(ids, "FillEmptyRows"), _behind(segments, "Cast", "Squeeze")
    if fill is None or ids is not fill.outputs[1] or not (cut := made_by(column, "Slice")):
        return None
    bounds = [None if (known := constant_of(each)) is None else known.tolist() for each in cut.inputs[1:]]
    if cut.inputs[0] is not fill.outputs[0] or bounds != _FIRST_COLUMN:
        return None
    bags, length = bags_in(op, *operands(fill)), (shape_of(table) or [None])[0]
    return bags if bags and isinstance(length, int) and 0 <= bags.default < length else None


def before_unique(table: Value, places: Value) -> tuple[Value, Value]:
    """`table[distinct][places]` is `table[ids]`."""
    gather, unique = made_by(table, "Gather"), made_by(numbers := _behind(places, "Cast", "Reshape"), "Unique")
    if gather is None or unique is None or unique.domain or attributes(gather).get("axis", 0):
        return table, places
    whole, distinct = operands(gather)
    is_pair = numbers is unique.outputs[2] and _as_given(distinct) is unique.outputs[0]
    return (whole, operands(unique)[0]) if is_pair else (table, places)


def _as_given(indices: Value) -> Value:
    """What `unwrapped` made these from."""
    choice = made_by(indices, "Where")
    if choice and np.all(constant_of(choice.inputs[1]) == Fault.NEGATIVE_INDEX.index):
        indices = operands(choice)[2]
    return operands(cast)[0] if (cast := made_by(indices, "Cast")) else indices


def _behind(value: Value, *op_types: str) -> Value:
    """A cast counts only if it is to a type that holds any index."""
    while (node := made_by(value, *op_types)) and value.dtype in (DataType.INT32, DataType.INT64):
        value = operands(node)[0]
    return value
