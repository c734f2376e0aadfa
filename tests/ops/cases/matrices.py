"""Matrix products and linear algebra."""

import tensorflow as tf

from tests.ops.table import case, floats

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
