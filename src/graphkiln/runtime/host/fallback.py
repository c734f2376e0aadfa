"""Run one node in TensorFlow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from graphkiln.errors import InputError, ModelError
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.ir.effects import IN_TENSORFLOW, STATEFUL_IN_TENSORFLOW
from graphkiln.ir.host import runs
from graphkiln.ops.fallback import input_types, reason_in, tensorflow, traced, vetted


@dataclass(frozen=True, eq=False)
class _Opaque:
    """A resource or a variant on its way to another node."""

    tensor: Any


@runs(STATEFUL_IN_TENSORFLOW, prepares=True)
@runs(IN_TENSORFLOW, folds=True, prepares=True)
def prepare(packed: np.ndarray | None, *constants: np.ndarray | None) -> Callable[..., tuple[Any, ...]]:
    try:
        definition = pb.NodeDef.FromString(None if packed is None else packed.item())
    except (DecodeError, TypeError):
        raise ModelError("its definition is damaged") from None
    vetted(definition.op)  # again, since a saved engine may come from anyone too
    tf, unknown = tensorflow(), [None] * len(constants)
    function, kinds = traced(definition, unknown, unknown), input_types(definition)
    opaque = (tf.resource, tf.variant)

    def run(_: np.ndarray, *arrays: np.ndarray) -> tuple[Any, ...]:
        with tf.init_scope(), tf.device("/CPU:0"):
            tensors = [
                tf.constant(array, parameter.dtype) if kind.is_array else array.item().tensor
                for array, kind, parameter in zip(arrays, kinds, function.inputs, strict=True)
            ]
            try:
                results = function(*tensors)
            except tf.errors.OpError as error:
                raise InputError(reason_in(error)) from None
        return tuple(_Opaque(each) if each.dtype in opaque else each.numpy() for each in results)

    return run
