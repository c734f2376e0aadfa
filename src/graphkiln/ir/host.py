"""The table of host ops, which `graphkiln.runtime.host` fills, and the way to call them.

A host op is a function from arrays to an array or a tuple of them, with the node's attributes as keywords. It raises
`InputError` for data that it cannot take. Its name and attributes are saved in engines, so they never change.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from onnx_ir import Value

from graphkiln.errors import InputError, ModelError
from graphkiln.ir.inference import TypeAndShape
from graphkiln.ir.values import constant_of, new_constant

Function = TypeVar("Function", bound=Callable[..., Any])

_GROWTH_WORTH_FOLDING = 2**20  # bytes


@dataclass(frozen=True)
class HostOp:
    function: Callable[..., Any]
    folds: bool
    """Whether its inputs alone decide its outputs, so that it may run while the model loads."""
    prepares: bool
    """Whether `function` takes the inputs that are constant, with None for the others, and returns what to call."""

    def bound(self, constants: Sequence[np.ndarray | None], attrs: Mapping[str, Any]) -> Callable[..., Any]:
        return self.function(*constants, **attrs) if self.prepares else partial(self.function, **attrs)


HOST_OPS: dict[str, HostOp] = {}


def runs(op_type: str, *, folds: bool = False, prepares: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        assert op_type not in HOST_OPS, f"{op_type} is defined twice"
        HOST_OPS[op_type] = HostOp(function, folds, prepares)
        return function

    return register


def computes(op_type: str) -> Callable[[Function], Function]:
    """`runs`, for an op whose inputs alone decide its outputs."""
    return runs(op_type, folds=True)


def call(function: Callable[..., Any], arrays: Sequence[Any], dtypes: Sequence[np.dtype]) -> list[np.ndarray]:
    try:
        results = function(*arrays)
        results = results if isinstance(results, tuple) else [results]
        if len(results) != len(dtypes):
            raise ValueError(f"it gives {len(results)} results, not {len(dtypes)}")
        return list(map(np.asarray, results, dtypes))
    except (IndexError, ValueError, OverflowError) as error:  # NumPy's checks of shapes, indices and ranges
        raise InputError(f"its inputs do not fit the op ({str(error).strip().rstrip('.')})") from error
    except MemoryError:
        raise InputError("its result is too large for this machine's memory") from None


def fold_host_op(
    op_type: str,
    inputs: Sequence[Value],
    types: Sequence[TypeAndShape],
    attrs: Mapping[str, Any],
    *,
    insist: bool = False,
) -> list[Value] | None:
    """The op's outputs as constants, or None where it must be left for run time.

    To `insist` is to take a result of any size, and a failure as the model's.
    """
    host_op = HOST_OPS.get(op_type)
    arrays = [array for value in inputs if (array := constant_of(value)) is not None]
    if host_op is None or not host_op.folds or len(arrays) < len(inputs):
        return None
    try:
        function = host_op.bound(arrays, {name: value for name, value in attrs.items() if value is not None})
        results = call(function, arrays, [dtype for dtype, _ in types])
    except InputError as error:
        if insist:
            raise ModelError(str(error)) from None
        return None  # it may lie on a path that is never taken; if not, it fails at run time with its name
    growth = sum(result.nbytes for result in results) - sum(array.nbytes for array in arrays)
    return None if growth > _GROWTH_WORTH_FOLDING and not insist else [new_constant(result) for result in results]
