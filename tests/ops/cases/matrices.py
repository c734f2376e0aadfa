"""Matrix products and linear algebra."""

import numpy as np
import tensorflow as tf

from tests.ops.table import case, floats, ints

raw = tf.raw_ops

case(
    "matmul-transposed",
    lambda a, b: raw.MatMul(a=a, b=b, transpose_a=True, transpose_b=True),
    floats(4, 3),
    floats(5, 4),
)
case(
    "batch-matmul",
    lambda x, y: [
        raw.BatchMatMul(x=x, y=x, adj_x=True),
        raw.BatchMatMulV2(x=x, y=y, adj_y=True),
        raw.BatchMatMulV3(x=y, y=x, Tout="float32", adj_y=True),
    ],
    *(floats(2, 1, 3, 4), floats(3, 5, 4)),
)
case(
    "matmul-of-other-types",
    lambda n: [
        *(
            tf.matmul(each := tf.cast(n, dtype), each, transpose_b=True)
            for dtype in ("int32", "int64", "half", "double")
        ),
        raw.BatchMatMulV3(x=tf.cast(n, "int8"), y=tf.cast(n, "int8"), Tout="int32", adj_x=True),
        raw.SparseMatMul(a=tf.cast(n, "float32"), b=floats(3, 2), a_is_sparse=True),
    ],
    ints(2, 3),
)
case("matmul-of-nothing", lambda a, b: [a @ b, b @ a], floats(2, 0), floats(0, 2))
case(
    "tensordot",
    lambda x, y: [tf.tensordot(x, y, 1), tf.tensordot(x, y, [[2, 1], [0, 1]])],
    floats(2, 3, 4),
    floats(4, 3),
)
case("cross", tf.linalg.cross, floats(2, 3), floats(2, 3, seed=1))

SQUARES, TALL = floats(2, 3, 3), floats(2, 4, 3)
POSITIVE = SQUARES @ SQUARES.mT + np.eye(3, dtype=np.float32)
case(
    "solvers",
    lambda a, b: [
        [[tf.linalg.inv(a, adjoint), tf.linalg.solve(a, b, adjoint)] for adjoint in (False, True)],
        [tf.linalg.triangular_solve(a, b[0], *flags) for flags in [(True, False), (False, False), (True, True)]],
        *(tf.linalg.det(a), tf.linalg.slogdet(a), tf.linalg.lu(a)),
    ],
    *(SQUARES, floats(2, 3, 2)),
)
case(
    "least-squares",
    lambda a, b: [
        raw.MatrixSolveLs(matrix=matrix, rhs=rhs, l2_regularizer=0.1, fast=fast)
        for matrix, rhs in [(a, b), (a[:, :2], b[:, :2])]
        for fast in (True, False)
    ],
    *(TALL, floats(2, 4, 2)),
)


def factors(positive, tall):
    """The sign of each eigenvector and singular vector is free."""
    vectors = [tf.linalg.eigh(positive), tf.linalg.svd(tall), tf.linalg.svd(tall, full_matrices=True)]
    values = [tf.linalg.eigvalsh(positive), tf.linalg.svd(tall, compute_uv=False)]
    exact = [tf.linalg.cholesky(positive), tf.linalg.qr(tall), tf.linalg.qr(tall, full_matrices=True)]
    return [tf.nest.map_structure(tf.abs, vectors), values, exact]


case("factorisations", factors, POSITIVE, TALL)


def einsum_case(equation, *shapes):
    case(
        f"einsum-{equation}",
        lambda *inputs: raw.Einsum(inputs=inputs, equation=equation),
        *(floats(*s) for s in shapes),
    )


einsum_case("abc,cde->abde", (2, 3, 4), (4, 2, 5))
einsum_case("aecd,abcd->acbe", (2, 3, 2, 4), (2, 5, 2, 4))
einsum_case("abcd,cde->abe", (2, 3, 2, 4), (2, 4, 5))
einsum_case("...ij,...jk->...ki", (2, 1, 3, 4), (3, 4, 5))
einsum_case("i,i->", (4,), (4,))
einsum_case("ix,jy->ji", (2, 3), (4, 5))
einsum_case("bi,bi->b", (2, 3), (2, 3))
einsum_case("iji->j", (3, 2, 3))
einsum_case("ij->jii", (3, 2))
