"""Variables that are written. All others are constants before they get here."""

from dataclasses import replace

import numpy as np
from onnx_ir import Value

from graphkiln.formats.tensors import TfType
from graphkiln.ir.effects import require
from graphkiln.ir.values import shape_of
from graphkiln.ops import handles
from graphkiln.ops.checks import ensure_shape
from graphkiln.ops.gathering import Policy
from graphkiln.ops.guards import reshaped_exactly
from graphkiln.ops.handles import load, store
from graphkiln.ops.operands import INT32, unwrapped, vector
from graphkiln.ops.registry import LOWERINGS, Op, lowers
from graphkiln.ops.scattering import as_rows, scatter_rows
from graphkiln.signature import Shape, zero
from graphkiln.tfgraph.resources import ND_SCATTERS, SCATTERS

_COMBINERS = {"Add": "add", "Max": "max", "Min": "min", "Mul": "mul", "Sub": "add", "Update": "none"}


@lowers("Variable", "VariableV2", "VarHandleOp", "TemporaryVariable")
def variable(
    op: Op,
    *,
    dtype: TfType,
    shape: Shape | None,
    container: str = "",
    shared_name: str = "",
    var_name: str = "",
    debug_name: str = "",
    allowed_devices: tuple[str, ...] = (),
) -> Value:
    blank = np.broadcast_to(zero(dtype.numpy), [size or 0 for size in shape or ()])
    return handles.new_handle(op, op.constant(blank), is_set=False)


@lowers("DestroyTemporaryVariable")
def last_value(op: Op, x: Value, *, var_name: str) -> Value:
    return x


@lowers("VariableShape")
def variable_shape(op: Op, x: Value, *, out_type: TfType = INT32) -> Value:
    return op.cast(op.Shape(x), out_type.numpy)


@lowers("IsVariableInitialized", "VarIsInitializedOp")
def is_initialized(op: Op, handle: Value) -> Value:
    return handles.is_set(op, handle) if handles.is_handle(handle) else op.constant(True)


@lowers("Assign")
def assign(op: Op, handle: Value, value: Value, *, validate_shape: bool = True, use_locking: bool = True) -> Value:
    maker = handles.maker_of(handle)
    shape = maker.attrs["shape"]
    if validate_shape and (shape or maker.op != "Variable"):  # in that op, () stands for any shape
        value = ensure_shape(op, value, shape=shape)
    return store(op, handle, value)


@lowers("AssignVariableOp")
def assign_resource(op: Op, handle: Value, value: Value, *, validate_shape: bool = False) -> None:
    assign(op, handle, value, validate_shape=validate_shape)


@lowers("AssignAdd", "AssignAddVariableOp", "AssignSub", "AssignSubVariableOp")
def add_to(op: Op, handle: Value, change: Value, *, use_locking: bool = False) -> Value:
    old = load(op, handle)
    change = reshaped_exactly(op, change, op.Shape(old))
    return store(op, handle, op.Add(old, change) if "Add" in op.node.op else op.Sub(old, change))


@lowers("CountUpTo", "ResourceCountUpTo")
def count_up(op: Op, handle: Value, *, limit: int, T: TfType) -> Value:
    count = load(op, handle)
    require(op, op.Less(count, limit), f"the count has reached its limit of {limit}")
    store(op, handle, op.Add(count, 1))
    return count


@lowers(*(name for name in SCATTERS if name != "ScatterUpdate"))
def change_rows(op: Op, handle: Value, indices: Value, updates: Value, *, use_locking: bool = False) -> Value:
    old, change = load(op, handle), op.node.op.rpartition("Scatter")[2]
    shape = vector(op, op.Shape(indices), op.Shape(old, start=1))
    updates = op.Expand(updates, shape) if shape_of(updates) == () else reshaped_exactly(op, updates, shape)
    rows, updates = as_rows(op, op.Neg(updates) if change == "Sub" else updates, indices)
    return store(op, handle, scatter_rows(op, old, unwrapped(op, rows), updates, _COMBINERS[change]))


@lowers("ScatterUpdate")
def set_rows(op: Op, handle: Value, indices: Value, updates: Value, *, use_locking: bool = True) -> Value:
    return change_rows(op, handle, indices, updates)


@lowers(*(name for name in ND_SCATTERS if name.startswith("Resource") or name.endswith("Update")))
def change_elements(
    op: Op, handle: Value, indices: Value, updates: Value, *, use_locking: bool = True, bad_indices_policy: Policy = ""
) -> Value:
    return _store_result_of(op, f"TensorScatter{op.node.op.rpartition('Nd')[2]}", handle, indices, updates)


@lowers(*(name for name in ND_SCATTERS if name not in LOWERINGS))
def change_elements_unlocked(
    op: Op, handle: Value, indices: Value, updates: Value, *, use_locking: bool = False, bad_indices_policy: Policy = ""
) -> Value:
    return change_elements(op, handle, indices, updates)


@lowers("ResourceStridedSliceAssign", "StridedSliceAssign")
def assign_slice(
    op: Op,
    handle: Value,
    *operands: Value,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    return _store_result_of(op, "TensorStridedSliceUpdate", handle, *operands)


def _store_result_of(op: Op, op_type: str, handle: Value, *operands: Value) -> Value:
    """`op_type` does to a tensor what the node in hand does to a variable, and has the same attributes."""
    (result,) = LOWERINGS[op_type](op, replace(op.node, op=op_type), [load(op, handle), *operands])
    return store(op, handle, result)
