"""Calls into ONNX Runtime, which both folds constants and is the CPU back end."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from graphkiln.ir.values import OPSET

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


@functools.cache
def kernel_types(op_type: str) -> Mapping[str, Collection[str]]:
    """The element types that the op has kernels for, by type variable. Nothing for an op that is made of others."""
    types = defaultdict(set)
    for kernel in _kernels().get(op_type, ()):
        for variable, names in kernel.type_constraints.items():
            types[variable].update(names)
    return dict(types)


@functools.cache
def _kernels() -> Mapping[str, list[Any]]:
    kernels = defaultdict(list)
    for kernel in native.get_all_opkernel_def():
        first, last = kernel.version_range
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain and first <= OPSET <= last:
            kernels[kernel.op_name].append(kernel)
    return kernels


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
