"""Factorisations and solvers. They run on the host, in LAPACK."""

from collections.abc import Sequence

from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import Dim, dims_of, dtype_of, fresh_name
from graphkiln.ops.matrices import transposed
from graphkiln.ops.operands import INT32, broadcast_shape
from graphkiln.ops.registry import Op, lowers


def _sizes(matrices: Value) -> tuple[tuple[Dim, ...], Dim, Dim, Dim]:
    """The batch, the rows, the columns, and the lesser of those two."""
    shape = dims_of(matrices)
    if len(shape) < 2:
        raise ModelError("its input must have at least 2 dimensions")
    rows, columns = shape[-2:]
    if isinstance(rows, int) and isinstance(columns, int):
        return shape[:-2], rows, columns, min(rows, columns)
    return shape[:-2], rows, columns, rows if rows == columns else fresh_name("n")


def _solved(op: Op, name: str, inputs: Sequence[Value], *shapes: Sequence[Dim | None], **attrs: int) -> Sequence[Value]:
    if dtype_of(inputs[0]).kind == "c":
        raise UnsupportedError("complex matrices are not supported")
    return op.host(name, inputs, [(dtype_of(inputs[0]), tuple(shape)) for shape in shapes], **attrs)


def _solution_shape(a: Value, b: Value) -> tuple[Dim | None, ...]:
    (batch, _, columns, _), (other, _, count, _) = _sizes(a), _sizes(b)
    return (*(broadcast_shape(batch, other) or ()), columns, count)


@lowers("Cholesky")
def cholesky(op: Op, a: Value) -> Sequence[Value]:
    return _solved(op, "Cholesky", [a], dims_of(a))


@lowers("MatrixInverse")
def invert(op: Op, a: Value, *, adjoint: bool = False) -> Sequence[Value]:
    return _solved(op, "MatrixInverse", [transposed(op, a) if adjoint else a], dims_of(a))


@lowers("MatrixSolve")
def solve(op: Op, a: Value, b: Value, *, adjoint: bool = False) -> Sequence[Value]:
    return _solved(op, "MatrixSolve", [transposed(op, a) if adjoint else a, b], _solution_shape(a, b))


@lowers("MatrixTriangularSolve")
def solve_triangular(op: Op, a: Value, b: Value, *, lower: bool = True, adjoint: bool = False) -> Sequence[Value]:
    inputs = [transposed(op, a) if adjoint else a, b]
    return _solved(op, "TriangularSolve", inputs, _solution_shape(a, b), lower=int(lower != adjoint))


@lowers("MatrixSolveLs")
def least_squares(op: Op, a: Value, b: Value, penalty: Value, *, fast: bool = True) -> Sequence[Value]:
    return _solved(op, "LeastSquares", [a, b, penalty], _solution_shape(a, b), fast=int(fast))


@lowers("MatrixDeterminant")
def determinant(op: Op, a: Value) -> Sequence[Value]:
    return _solved(op, "Determinant", [a], _sizes(a)[0])


@lowers("LogMatrixDeterminant")
def log_determinant(op: Op, a: Value) -> Sequence[Value]:
    return _solved(op, "LogDeterminant", [a], *[_sizes(a)[0]] * 2)


@lowers("Lu")
def lu(op: Op, a: Value, *, output_idx_type: TfType = INT32) -> Sequence[Value]:
    batch, rows, *_ = _sizes(a)
    return op.host("Lu", [a], [(dtype_of(a), dims_of(a)), (output_idx_type.numpy, (*batch, rows))])


@lowers("Qr")
def qr(op: Op, a: Value, *, full_matrices: bool = False) -> Sequence[Value]:
    batch, rows, columns, least = _sizes(a)
    shared = rows if full_matrices else least
    return _solved(op, "Qr", [a], (*batch, rows, shared), (*batch, shared, columns), full=int(full_matrices))


@lowers("Svd")
def svd(op: Op, a: Value, *, compute_uv: bool = True, full_matrices: bool = False) -> Sequence[Value]:
    """The sign of each pair of singular vectors is free, and need not be TensorFlow's."""
    batch, rows, columns, least = _sizes(a)
    vectors = [(*batch, size, size if full_matrices else least) if compute_uv else (0,) for size in (rows, columns)]
    return _solved(op, "Svd", [a], (*batch, least), *vectors, vectors=int(compute_uv), full=int(full_matrices))


@lowers("SelfAdjointEigV2")
def eigh(op: Op, a: Value, *, compute_v: bool = True) -> Sequence[Value]:
    """The sign of each eigenvector is free, and need not be TensorFlow's."""
    batch, rows, *_ = _sizes(a)
    return _solved(op, "Eigh", [a], (*batch, rows), dims_of(a) if compute_v else (0,), vectors=int(compute_v))
