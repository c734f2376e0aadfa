"""Compute an op in a wider element type, where ONNX or ONNX Runtime lacks it for the type at hand."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from onnx_ir import DataType

from graphkiln.ir.inference import schema_of

Accepted = Callable[[str], Mapping[str, Collection[str]]]
"""For an op, the types that each of its type variables may take, spelled as `tensor(float)`."""

# Each holds every value of the type that it stands in for. Sums and products wrap around as they are cast back.
_WIDER = {
    DataType.BOOL: (DataType.UINT8, DataType.INT32, DataType.INT64, DataType.FLOAT),
    DataType.INT8: (DataType.INT32, DataType.INT64),
    DataType.UINT8: (DataType.INT32, DataType.UINT32, DataType.INT64),
    DataType.INT16: (DataType.INT32, DataType.INT64),
    DataType.UINT16: (DataType.INT32, DataType.UINT32, DataType.INT64),
    DataType.INT32: (DataType.INT64,),
    DataType.UINT32: (DataType.INT64,),
    DataType.FLOAT16: (DataType.FLOAT,),
    DataType.BFLOAT16: (DataType.FLOAT,),
}
# These only look at the bits, so an int64 serves for a uint64.
_BLIND_TO_SIGN = frozenset("CumSum Neg NonZero ReduceProd ReduceSum Trilu Unique Where".split())
# These only pick among the elements, so a float that holds them all serves for an integer.
_PICKING = frozenset("DepthToSpace MaxPool SpaceToDepth".split())
_AS_FLOAT = {
    **dict.fromkeys((DataType.INT16, DataType.UINT16), (DataType.FLOAT,)),
    **dict.fromkeys((DataType.INT32, DataType.UINT32), (DataType.DOUBLE,)),
}


@functools.cache
def allowed_by_onnx(op_type: str) -> Mapping[str, Collection[str]]:
    return {each.type_param_str: each.allowed_type_strs for each in schema_of(op_type).type_constraints}


@functools.cache
def stand_ins(
    op_type: str, given: tuple[DataType | None, ...], outputs: int, accepted: Accepted
) -> tuple[Sequence[DataType | None], Sequence[DataType | None]] | None:
    """The types to cast the inputs to and the outputs back to, if there is a need and a way. None is no cast."""
    schema, limits = schema_of(op_type), accepted(op_type)
    reads, writes = _variables(schema.inputs, len(given)), _variables(schema.outputs, outputs)
    changes = {}
    for variable, dtype in zip(reads, given, strict=True):
        if dtype is not None and variable in limits and _spelled(dtype) not in limits[variable]:
            wider = next((each for each in _candidates(op_type, dtype) if _spelled(each) in limits[variable]), None)
            if wider is None:
                return None
            changes[variable] = dtype, wider
    if not changes:
        return None
    return (
        [changes[variable][1] if variable in changes else None for variable in reads],
        [changes[variable][0] if variable in changes else None for variable in writes],
    )


def _candidates(op_type: str, dtype: DataType) -> Sequence[DataType]:
    if dtype == DataType.UINT64:
        return (DataType.INT64,) if op_type in _BLIND_TO_SIGN else ()
    wider = _WIDER.get(dtype, ())
    if op_type in _PICKING:
        return (*wider, *_AS_FLOAT.get(dtype, ()))
    return [each for each in wider if each.is_floating_point() == dtype.is_floating_point()]


def _variables(formals: Sequence, count: int) -> list[str]:
    return [formals[min(index, len(formals) - 1)].type_str for index in range(count)]


def _spelled(dtype: DataType) -> str:
    return f"tensor({dtype.name.lower()})"
