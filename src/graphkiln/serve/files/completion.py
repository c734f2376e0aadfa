"""Fills in what a config leaves out, from the model itself, and checks what it does say."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.errors import ModelError, UnsupportedError, listing
from graphkiln.serve.datatypes import DATATYPES, config_type
from graphkiln.serve.files.config import PLATFORMS, Config, triton
from graphkiln.signature import Shape, TensorSpec, shape_text

if TYPE_CHECKING:
    from graphkiln.engine import Engine


def complete(given: Config, engine: "Engine", default_max_batch_size: int, default_count: int = 0) -> Config:
    config = copy.deepcopy(given)
    config.platform = config.platform or PLATFORMS.get(engine.source_kind, PLATFORMS["graphdef"])
    config.backend = "tensorflow"
    _list_tensors("input", config.input, engine.inputs)
    _list_tensors("output", config.output, engine.outputs)
    tensors = [(entry, engine.inputs[entry.name]) for entry in config.input]
    tensors += [(entry, engine.outputs[entry.name]) for entry in config.output]

    # An absent max_batch_size reads as 0, so it is the dims that tell whether the batch axis was left out.
    may_batch = engine.batchable and all(
        spec.shape for spec in engine.inputs.values()
    )  # Of any rank, it may be a scalar.
    if not config.max_batch_size and may_batch and not any(_states_every_axis(*pair) for pair in tensors):
        config.max_batch_size = default_max_batch_size
    for entry, spec in tensors:
        _complete_type(entry, spec)
        _complete_dims(entry, spec, batched=config.max_batch_size > 0)
        _check_reshape(entry)
        _check_shape(entry, spec, config.max_batch_size)
    _complete_instances(config, on_gpu=engine.device != "cpu", default_count=default_count)
    if config.max_batch_size > 1 and engine.runs_rows_apart:
        config.dynamic_batching.SetInParent()
    return config


def stated_specs(entries: Any) -> dict[str, TensorSpec]:
    """The types of an ensemble's tensors, which its config must state since there is no model to ask."""
    dtypes = {_type_number(dtype): dtype for dtype in DATATYPES}
    for entry in entries:
        if entry.data_type not in dtypes or not entry.dims:
            raise ModelError(f"In an ensemble, {entry.name!r} needs a data_type and dims.")
        _check_reshape(entry)
    return {entry.name: TensorSpec(dtypes[entry.data_type], None) for entry in entries}


def full_shape(dims: Sequence[int], batched: bool) -> Shape:
    return (None,) * batched + tuple(None if size == -1 else size for size in dims)


def model_dims(entry: Any) -> Sequence[int]:
    """The dims on the model's side of a tensor's reshape."""
    return entry.reshape.shape if entry.HasField("reshape") else entry.dims


def _list_tensors(role: str, entries: Any, specs: Mapping[str, TensorSpec]) -> None:
    names = [entry.name for entry in entries]
    if unknown := [name for name in names if name not in specs]:
        raise ModelError(f"Its config lists the {role} {listing(unknown)}, but the model has {listing(specs)}.")
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ModelError(f"Its config lists the {role} {listing(repeated)} more than once.")
    for name in specs:
        if name not in names:
            entries.add(name=name)


def _states_every_axis(entry: Any, spec: TensorSpec) -> bool:
    return bool(entry.dims) and (spec.shape is None or len(model_dims(entry)) == len(spec.shape))


def _type_number(dtype: np.dtype) -> int:
    return triton.pool.FindEnumTypeByName("inference.DataType").values_by_name[config_type(dtype)].number


def _complete_type(entry: Any, spec: TensorSpec) -> None:
    if spec.dtype not in DATATYPES:
        raise UnsupportedError(f"{entry.name!r} has type {spec.dtype}, which Triton's protocol cannot carry.")
    if entry.data_type not in (0, _type_number(spec.dtype)):
        raise ModelError(f"The data_type of {entry.name!r} must be {config_type(spec.dtype)}, as it is in the model.")
    entry.data_type = _type_number(spec.dtype)


def _complete_dims(entry: Any, spec: TensorSpec, batched: bool) -> None:
    if entry.dims or entry.HasField("reshape") or spec.shape is None:
        return
    entry.dims.extend(-1 if size is None else size for size in spec.shape[batched:])
    if not entry.dims:  # Triton's spelling of a scalar
        entry.dims.append(1)
        entry.reshape.SetInParent()


def _check_reshape(entry: Any) -> None:
    outer, inner = list(entry.dims), list(model_dims(entry))
    if min(outer + inner, default=0) < -1:
        raise ModelError(f"The dims of {entry.name!r} must be sizes, or -1 for a free one.")
    if entry.HasField("reshape") and not outer:
        raise ModelError(f"{entry.name!r} has a reshape, so it needs dims too.")
    if (outer.count(-1), math.prod(outer)) != (inner.count(-1), math.prod(inner)):
        raise ModelError(f"The dims {outer} of {entry.name!r} cannot be reshaped to {inner}.")


def _check_shape(entry: Any, spec: TensorSpec, max_batch_size: int) -> None:
    if spec.shape is None:
        return
    actual = f"{entry.name!r} has shape {shape_text(spec.shape)} in the model"
    if max_batch_size and spec.shape[:1] != (None,):
        raise ModelError(f"{actual}. With no free first axis, max_batch_size must be 0, not {max_batch_size}.")
    stated = full_shape(model_dims(entry), batched=max_batch_size > 0)
    if len(stated) != len(spec.shape) or any(
        None not in sizes and sizes[0] != sizes[1] for sizes in zip(stated, spec.shape, strict=True)
    ):
        batch_axis = "with the batch axis that max_batch_size adds" if max_batch_size else "with max_batch_size 0"
        raise ModelError(f"{actual}, but {shape_text(stated)} in its config, {batch_axis}.")


def _complete_instances(config: Config, on_gpu: bool, default_count: int) -> None:
    if not config.instance_group:
        config.instance_group.add()
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        group.kind = "KIND_GPU" if on_gpu else "KIND_CPU"
        if group.count <= 0:
            group.count = default_count or 2  # so that one request computes while the next is copied in
