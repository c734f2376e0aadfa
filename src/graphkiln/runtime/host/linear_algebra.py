"""Factorisations and solvers, over the last two axes."""

from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes

_UNUSED = np.zeros(0)


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64)


@computes("Cholesky")
def cholesky(a: np.ndarray) -> np.ndarray:
    """A matrix that is not positive definite gives NaNs, and spoils no other."""
    factors = np.empty(a.shape)
    for index in np.ndindex(a.shape[:-2]):
        try:
            factors[index] = np.linalg.cholesky(_wide(a[index]))
        except np.linalg.LinAlgError:
            if a.shape[-1] != a.shape[-2]:
                raise
            factors[index] = np.tril(np.full(a.shape[-2:], np.nan))
    return factors


@computes("MatrixInverse")
def inverse(a: np.ndarray) -> np.ndarray:
    return np.linalg.inv(_wide(a))


@computes("MatrixSolve")
def solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.linalg.solve(_wide(a), _wide(b))


@computes("TriangularSolve")
def solve_triangular(a: np.ndarray, b: np.ndarray, *, lower: int) -> np.ndarray:
    return solve(np.tril(a) if lower else np.triu(a), b)


@computes("LeastSquares")
def least_squares(a: np.ndarray, b: np.ndarray, penalty: np.ndarray, *, fast: int) -> np.ndarray:
    """Only the fast way, by the normal equations, heeds the penalty."""
    if not fast:
        return np.linalg.pinv(_wide(a), rtol=np.finfo(a.dtype).eps * min(a.shape[-2:])) @ b
    a, ridge = _wide(a), penalty * np.eye(min(a.shape[-2:]))
    return solve(a.mT @ a + ridge, a.mT @ b) if a.shape[-2] >= a.shape[-1] else a.mT @ solve(a @ a.mT + ridge, b)


@computes("Determinant")
def determinant(a: np.ndarray) -> np.ndarray:
    return np.linalg.det(_wide(a))


@computes("LogDeterminant")
def log_determinant(a: np.ndarray) -> tuple[Any, ...]:
    return tuple(np.linalg.slogdet(_wide(a)))


@computes("Lu")
def lu(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With partial pivoting: both factors in one matrix, and the order of the rows."""
    if a.shape[-1] != a.shape[-2]:
        raise InputError("its matrices must be square")
    factors, orders = a.copy(), np.broadcast_to(np.arange(a.shape[-1]), a.shape[:-1]).copy()
    for index in np.ndindex(a.shape[:-2]):
        matrix, order = factors[index], orders[index]
        for at in range(len(matrix)):
            swap = [at, at + int(np.argmax(np.abs(matrix[at:, at])))]
            matrix[swap], order[swap] = matrix[swap[::-1]], order[swap[::-1]]
            if not matrix[at, at]:
                raise InputError("its input is not invertible")
            matrix[at + 1 :, at] /= matrix[at, at]
            matrix[at + 1 :, at + 1 :] -= np.outer(matrix[at + 1 :, at], matrix[at, at + 1 :])
    return factors, orders


@computes("Qr")
def qr(a: np.ndarray, *, full: int) -> tuple[Any, ...]:
    return tuple(np.linalg.qr(_wide(a), "complete" if full else "reduced"))


@computes("Svd")
def svd(a: np.ndarray, *, vectors: int, full: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if not vectors:
        return np.linalg.svdvals(_wide(a)), _UNUSED, _UNUSED
    left, values, right = np.linalg.svd(_wide(a), full_matrices=bool(full))
    return values, left, right.mT


@computes("Eigh")
def eigh(a: np.ndarray, *, vectors: int) -> tuple[Any, ...]:
    return tuple(np.linalg.eigh(_wide(a))) if vectors else (np.linalg.eigvalsh(_wide(a)), _UNUSED)
