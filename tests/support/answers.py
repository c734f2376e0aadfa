"""One table of tolerances, for every comparison with TensorFlow."""

import numpy as np

# Relative to each element, and to the largest element of the array.
TOLERANCES = {
    "float64": (1e-9, 1e-10),
    "complex128": (1e-9, 1e-10),
    "float32": (1e-4, 1e-5),
    "complex64": (1e-4, 1e-5),
    "float16": (1e-2, 2e-3),
    "bfloat16": (5e-2, 2e-2),
}
PRECISIONS = {"tf32": "float16", "fp16": "float16"}  # both have 11 significant bits


def assert_same(got, want, precision="fp32"):
    """Types and shapes must be equal, floats close, and all else exact."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.name not in TOLERANCES:
        np.testing.assert_array_equal(got, want)
        return
    relative, absolute = TOLERANCES[PRECISIONS.get(precision, want.dtype.name)]
    got, want = (array.astype(np.complex128 if want.dtype.kind == "c" else np.float64) for array in (got, want))
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=relative, atol=absolute * scale)
