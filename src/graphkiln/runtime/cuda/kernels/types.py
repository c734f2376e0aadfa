"""Element types in the kernel language. A float that is narrow in memory is a float32 in registers."""

import ml_dtypes
import numpy as np

BFLOAT16, FLOAT8 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)

_NARROW_FLOATS = {
    np.dtype(np.float16): ("float16", "fp16"),
    BFLOAT16: ("bfloat16", "bf16"),
    FLOAT8: ("float8e4nv", "fp8e4nv"),
}


def is_narrow_float(dtype: np.dtype) -> bool:
    return dtype in _NARROW_FLOATS


def is_floating(dtype: np.dtype) -> bool:
    return dtype in (np.float32, np.float64) or is_narrow_float(dtype)


def pointer_type(dtype: np.dtype) -> str:
    if is_narrow_float(dtype):
        return f"*{_NARROW_FLOATS[dtype][1]}"
    return f"*{ {'b': 'u', 'f': 'fp'}.get(dtype.kind, dtype.kind) }{dtype.itemsize * 8}"


def language_type(dtype: np.dtype) -> str:
    return f"tl.{_NARROW_FLOATS[dtype][0] if is_narrow_float(dtype) else dtype.name}"


def working_type(dtype: np.dtype) -> str:
    return "tl.int1" if dtype == np.bool_ else "tl.float32" if is_narrow_float(dtype) else f"tl.{dtype.name}"


def widened(expression: str, dtype: np.dtype) -> str:
    """A loaded value in its working type."""
    if dtype == np.bool_:
        return f"({expression} != 0)"
    return f"{expression}.to(tl.float32)" if is_narrow_float(dtype) else expression


def stored(expression: str, dtype: np.dtype) -> str:
    """A value in the type that it has in memory."""
    if dtype in (BFLOAT16, FLOAT8):
        return f"to_{'bfloat16' if dtype == BFLOAT16 else 'float8'}({expression}.to(tl.float32))"
    return f"{expression}.to(tl.{'uint8' if dtype == np.bool_ else dtype.name})"


def literal(number: float, dtype: np.dtype, shape: str = "[]") -> str:
    if not is_floating(dtype):
        return f"tl.full({shape}, {int(number)}, {working_type(dtype)})"
    if number == 0 and np.signbit(number):  # the language reads any zero as a positive one
        return f"(tl.full({shape}, 0.0, {working_type(dtype)}) * -1.0)"
    text = repr(float(number)) if np.isfinite(number) else f'float("{float(number)}")'
    return f"tl.full({shape}, {text}, {working_type(dtype)})"
