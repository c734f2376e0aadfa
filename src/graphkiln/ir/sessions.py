"""Calls into ONNX Runtime, which both folds constants and is the CPU back end."""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from graphkiln.ir.values import OPSET

Call = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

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
_UNSAFE_OPTIMIZERS = ["ClipQuantRewrite", "ReluQuantRewrite", "ConvMulFusion"]


@functools.cache
def kernel_types(op_type: str) -> Mapping[str, Collection[str]]:
    """The element types that the op has kernels for, by type variable. Nothing for an op that is made of others."""
    types = defaultdict(set)
    for kernel in _kernels().get(op_type, ()):
        for variable, names in kernel.type_constraints.items():
            types[variable].update(names)
    if op_type.startswith("Scatter"):  # these are listed, but cannot add
        types["T"] -= {"tensor(float16)", "tensor(bfloat16)"}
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


def open_session(
    model: onnx.ModelProto, options: onnxruntime.SessionOptions, *, blocked_layout: bool = True
) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        ["CPUExecutionProvider"],
        enable_fallback=False,
        disabled_optimizers=_UNSAFE_OPTIMIZERS if blocked_layout else [*_UNSAFE_OPTIMIZERS, "NchwcTransformer"],
    )


def caller(session: onnxruntime.InferenceSession) -> Call:
    """Asking a session for its inputs and outputs takes as long as a small segment does, so it is done once."""
    ends = session.get_inputs(), session.get_outputs()
    inputs, outputs = ([entry.name for entry in side] for side in ends)
    native_run = session._sess.run  # the public `run` first checks the names again, in time that is their count squared

    def with_bfloat16(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = session.run_with_ort_values(outputs, dict(zip(inputs, map(to_value, arrays), strict=True)))
        return [_to_array(value) for value in values]

    def plainly(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return native_run(outputs, {name: _plain(arrays[index]) for index, name in enumerate(inputs)}, None)

    return with_bfloat16 if any(entry.type == "tensor(bfloat16)" for side in ends for entry in side) else plainly


def run(session: onnxruntime.InferenceSession, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return caller(session)(arrays)


def _plain(array: np.ndarray) -> np.ndarray:
    """Contiguous and aligned, as it nearly always is already."""
    is_plain = isinstance(array, np.ndarray) and (flags := array.flags).c_contiguous and flags.aligned
    return array if is_plain else np.require(array, requirements=("C", "A"))


def to_value(array: np.ndarray) -> onnxruntime.OrtValue:
    """ONNX Runtime does not know NumPy's bfloat16 and float8, which therefore travel as bits."""
    array = _plain(array)
    if array.dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn):
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), element)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _to_array(value: onnxruntime.OrtValue) -> np.ndarray:
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return value.numpy().copy()
    bits = bytearray(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()))
    return np.frombuffer(bits, ml_dtypes.bfloat16).reshape(value.shape())
