"""TF-TRT's parameters, and what has become of each."""

import logging
from typing import Any, NamedTuple

from graphkiln.errors import InputError, listing

DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES = 1 << 30

log = logging.getLogger(__name__)


class UsageError(InputError, ValueError, RuntimeError):
    """TF-TRT raised one of the last two for a mistake in a script."""


class TrtPrecisionMode:
    FP32 = "FP32"
    FP16 = "FP16"
    INT8 = "INT8"

    @staticmethod
    def supported_precision_modes() -> list[str]:
        return [*_PRECISIONS, *map(str.lower, _PRECISIONS)]


class TrtConversionParams(NamedTuple):
    """The last three were fields up to TensorFlow 2.2."""

    max_workspace_size_bytes: int = DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES
    precision_mode: str = TrtPrecisionMode.FP32
    minimum_segment_size: int = 3
    maximum_cached_engines: int = 1
    use_calibration: bool = True
    allow_build_at_runtime: bool = True
    rewriter_config_template: Any = None
    is_dynamic_op: bool | None = None
    max_batch_size: int = 1


DEFAULT_TRT_CONVERSION_PARAMS = TrtConversionParams()

_PRECISIONS = (TrtPrecisionMode.FP32, TrtPrecisionMode.FP16, TrtPrecisionMode.INT8)
_ANY_SHAPE = "an engine takes every shape that its model does"
_NO_GRAPPLER = "TensorFlow does not optimise or run the graph"
_OBSOLETE = {
    "allow_build_at_runtime": _ANY_SHAPE,
    "convert_tf1_model": "models of every version are read alike",
    "dynamic_shape_profile_strategy": _ANY_SHAPE,
    "nodes_denylist": "the signature names the outputs, and no node is left to TensorFlow by name",
    "is_dynamic_op": _ANY_SHAPE,
    "max_workspace_size_bytes": "an engine plans its own memory",
    "maximum_cached_engines": "kernels are kept for every shape",
    "minimum_segment_size": "each node is placed by its cost, and `graphkiln inspect` says where",
    "options": "what is saved is not a SavedModel",
    "rewriter_config_template": _NO_GRAPPLER,
    "save_gpu_specific_engines": "an engine loads on any card, and is tuned again there",
    "session_config": _NO_GRAPPLER,
    "use_dynamic_shape": _ANY_SHAPE,
}


def precision_for(params: TrtConversionParams) -> str:
    mode = params.precision_mode
    mode = (mode.decode() if isinstance(mode, bytes) else str(mode)).upper()
    if mode not in _PRECISIONS:
        raise UsageError(f"Unknown precision_mode {params.precision_mode!r}. Choose from {listing(_PRECISIONS)}.")
    return mode.lower()


def notice(**given: Any) -> None:
    """One line for each argument that has lost its meaning, unless it is None or its default."""
    for name, value in given.items():
        if name in _OBSOLETE and value is not None and value != TrtConversionParams._field_defaults.get(name):
            log.warning("%s has no effect: %s.", name, _OBSOLETE[name])
