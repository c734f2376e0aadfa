"""The config.pbtxt of a model folder for a stock Triton."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import text_format

from graphkiln.errors import UnsupportedError
from graphkiln.serve.datatypes import DATATYPES, config_type
from graphkiln.serve.files.config import triton
from graphkiln.signature import ShapeRange, Signature, TensorSpec

_USUAL_BATCH = 32


def config_for(
    signature: Signature, ranges: Mapping[str, ShapeRange], *, is_plan: bool, rows_stay_apart: bool
) -> tuple[str, list[str]]:
    """Its text, and notes. It has no name, so the folder can have any. Requests are joined only where that is safe."""
    firsts = [(each.smallest[0], each.largest[0]) for each in ranges.values() if each.smallest]
    is_batched = rows_stay_apart and (not is_plan or all(low == 1 for low, _ in firsts))
    config = triton.ModelConfig(
        platform="tensorrt_plan" if is_plan else "onnxruntime_onnx",
        max_batch_size=min((high for _, high in firsts), default=_USUAL_BATCH) if is_batched else 0,
        input=[_entry(name, spec, is_batched) for name, spec in signature.inputs.items()],
        output=[_entry(name, spec, is_batched) for name, spec in signature.outputs.items()],
        dynamic_batching={} if is_batched else None,
    )
    notes = [
        f"Triton has no scalars, so its clients see {each.name!r} with a last dimension of 1."
        for each in (*config.input, *config.output)
        if each.HasField("reshape")
    ]
    if is_plan:
        notes.append("Triton loads a plan only from the release of TensorRT that it ships, and none from TensorRT-RTX.")
    return text_format.MessageToString(config, use_short_repeated_primitives=True), notes


def _entry(name: str, spec: TensorSpec, is_batched: bool) -> dict[str, Any]:
    if spec.shape is None:
        raise UnsupportedError(f"Triton needs the rank of {name!r}. State the model's input shapes with --shape.")
    if spec.dtype not in DATATYPES:
        raise UnsupportedError(f"Triton has no type for {name!r}, which is {spec}.")
    dims = [-1 if size is None else size for size in spec.shape[is_batched:]]
    return {"name": name, "data_type": config_type(spec.dtype), "dims": dims or [1], "reshape": None if dims else {}}
