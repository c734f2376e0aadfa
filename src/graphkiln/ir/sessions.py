"""Calls into ONNX Runtime, which both folds constants and is the CPU back end."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

FAILURES = (
    native.Fail,
    native.InvalidArgument,
    native.InvalidGraph,
    native.NotImplemented,
    native.RuntimeException,
    RuntimeError,
)

_FATAL_ONLY = 4

# Our own rewrites do the work of these wherever it is safe.
_UNSAFE_OPTIMIZERS = ["ConvMulFusion"]


def quiet_options() -> onnxruntime.SessionOptions:
    """We report failures ourselves, in TensorFlow's terms."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return options


def open_session(model: onnx.ModelProto, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        ["CPUExecutionProvider"],
        enable_fallback=False,
        disabled_optimizers=_UNSAFE_OPTIMIZERS,
    )


def run(session: onnxruntime.InferenceSession, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    inputs = zip(session.get_inputs(), arrays, strict=True)
    return session.run(None, {entry.name: np.require(array, requirements="CA") for entry, array in inputs})
