"""Stage 5: choose the type that each node computes in. The graph then says it all, through its casts."""

import ml_dtypes
import numpy as np
from onnx_ir import Graph

from graphkiln.errors import InputError, UnsupportedError, listing
from graphkiln.precision.narrow import narrowed

PRECISIONS = ("auto", "fp32", "tf32", "fp16", "bf16", "int8", "fp8")

_NARROW_TYPES = {"fp16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}
_AVAILABLE = ("auto", "fp32", "tf32", "fp16")


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"Unknown precision {precision!r}. Choose from {listing(_AVAILABLE)}.")
    if precision not in _AVAILABLE:
        raise UnsupportedError(f"This version cannot build {precision} engines. Choose from {listing(_AVAILABLE)}.")


def with_precision(graph: Graph, precision: str) -> Graph:
    """TF32 is a way to multiply float32 tensors, so it is the back end's matter and leaves the graph alone."""
    return narrowed(graph, _NARROW_TYPES[precision]) if precision in _NARROW_TYPES else graph
