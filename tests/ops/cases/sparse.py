"""Sparse and ragged tensors, sets and crosses."""

import numpy as np
import tensorflow as tf

from tests.ops.cases.examples import flat
from tests.ops.cases.strings import strings
from tests.ops.table import case, floats, ints

raw, sparse = tf.raw_ops, tf.sparse


def parts(dense):
    present = dense != (b"" if dense.dtype == object else 0)
    return np.argwhere(present), dense[present], np.array(dense.shape)


def sparse_case(name, function, *dense, others=()):
    """The ranks are fixed, and the numbers of values free."""
    arrays = [*(part for each in dense for part in parts(each)), *others]
    free = [*(shape for each in dense for shape in ([None, each.ndim], [None], [each.ndim])), *map(np.shape, others)]

    def traced(*inputs):
        tensors = [tf.SparseTensor(*inputs[3 * at : 3 * at + 3]) for at in range(len(dense))]
        return flat(function(*tensors, *inputs[3 * len(dense) :]))

    case(name, traced, *arrays, free=free)


def backwards(x):
    return tf.SparseTensor(x.indices[::-1], x.values[::-1], x.dense_shape)


A = np.array([[0, 1.5, 0, -2, 0], [0, 0, 0, 0, 0], [3, -4, 0, 0, 5], [0, 0, 0, 0, 0]], np.float32)
B = np.array([[1, -1.5, 0, 3, 0], [0, 0, 0, 0, 0], [0, 0, -1, 0, 0], [0, 7, 0, 0, 0]], np.float32)
WORDS = strings("a", b"b\0", "", "", "", "", "c", "", "a", "d", "", "").reshape(4, 3)
IDS = np.array([[2**40, 3], [1, 0], [-5, 0], [0, 0]])
CUBE = ints(2, 3, 4, low=-1, high=2, dtype=np.int64)

for name, dense in {"floats": A, "strings": WORDS, "empty": A * 0}.items():
    sparse_case(
        f"sparse-moves-{name}",
        lambda x, fill: [
            sparse.to_dense(x),
            sparse.to_dense(backwards(x), fill, validate_indices=False),
            sparse.reshape(x, [2, -1, 1]),
            sparse.reshape(x, [-1]),
            sparse.fill_empty_rows(x, fill),
            raw.SparseFillEmptyRows(
                indices=x.indices[::-1], values=x.values, dense_shape=x.dense_shape, default_value=fill
            ),
            sparse.reorder(backwards(x)),
            *(sparse.concat(axis, [x, x]) for axis in (0, -1)),
            *(sparse.slice(x, *where) for where in [([1, 1], [2, 9]), ([9, 0], [1, 2])]),
            *(sparse.split(x, count, axis) for count, axis in [(3, 0), (2, -1)]),
        ],
        dense,
        others=[np.array(b"-" if dense.dtype == object else 9, dense.dtype)],
    )
case(
    "sparse-to-dense-low-ranks",
    lambda x: [
        raw.SparseToDense(sparse_indices=each, output_shape=[5], sparse_values=True, default_value=False)
        for each in (x, x[0])
    ],
    np.array([1, 3], np.int32),
)
sparse_case(
    "sparse-maths",
    lambda a, b, dense: [
        *(sparse.add(a, b, threshold) for threshold in (0, 1.25)),
        sparse.maximum(a, b),
        sparse.minimum(a, b),
        sparse.add(a, dense),
        a * dense[0],
        a / dense[:, :1],
        raw.SparseDenseCwiseAdd(sp_indices=a.indices, sp_values=a.values, sp_shape=a.dense_shape, dense=dense),
        sparse.sparse_dense_matmul(a, dense, adjoint_a=True),
        sparse.sparse_dense_matmul(a, dense, adjoint_b=True),
        sparse.softmax(a),
        sparse.softmax(backwards(b)),
    ],
    A,
    B,
    others=[floats(4, 5)],
)
sparse_case(
    "sparse-reductions",
    lambda x: [
        reduce(x, axes, keep, as_sparse)
        for reduce in (sparse.reduce_sum, sparse.reduce_max)
        for axes, keep in [(-1, False), ([0, 2], True), (None, False)]
        for as_sparse in (False, True)
    ],
    CUBE,
)
sparse_case(
    "sparse-sets",
    lambda a, b, dense: [
        *(operation(a, b) for operation in (tf.sets.union, tf.sets.intersection, tf.sets.difference)),
        tf.sets.difference(dense, b, aminusb=False),
        tf.sets.intersection(dense, dense[::-1]),
        tf.sets.size(a),
    ],
    CUBE,
    CUBE[::-1] * 2 + 1,
    others=[ints(2, 3, 2, low=0, high=3, dtype=np.int64)],
)
sparse_case(
    "sparse-counts",
    lambda x, flat_x, none: [
        raw.SparseBincount(
            indices=each.indices, values=each.values, dense_shape=each.dense_shape, size=4, weights=w, binary_output=b
        )
        for each in (x, flat_x)
        for w, b in [(none, False), (none, True), (tf.cast(each.values, tf.float32), False)]
    ],
    ints(3, 6, low=0, high=6),
    ints(9, low=0, high=6),
    others=[floats(0)],
)
sparse_case(
    "sparse-crosses",
    lambda words, ids, names, numbers: [
        raw.SparseCross(
            indices=[words.indices],
            values=[words.values],
            shapes=[words.dense_shape],
            dense_inputs=[names],
            hashed_output=False,
            num_buckets=0,
            hash_key=0,
            out_type=tf.string,
            internal_type=tf.string,
        ),
        sparse.cross([words, ids, names], separator="|"),
        *(sparse.cross_hashed([words, names, ids, numbers], *each) for each in [(0,), (1000, 2**63 - 5)]),
        *(
            raw.SparseCrossHashed(
                indices=[words.indices, ids.indices],
                values=[words.values, ids.values],
                shapes=[words.dense_shape, ids.dense_shape],
                dense_inputs=[names] if strong else [names, numbers],
                num_buckets=0,
                strong_hash=strong,
                salt=[5, -7],
            )
            for strong in (False, True)
        ),
    ],
    WORDS,
    IDS,
    others=[strings(*"stuvwxyz").reshape(4, 2), ints(4, 1, dtype=np.int64)],
)


def ragged_case(name, function, values, *splits):
    def traced(values, *splits):
        return flat(function(tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)))

    case(name, traced, values, *splits, free=[[None, *values.shape[1:]], *[[None]] * len(splits)])


def moves(x):
    return [
        x.to_tensor(),
        x.to_tensor(x.flat_values[0], shape=[5, 2, *[None] * (x.shape.rank - 2)]),
        tf.RaggedTensor.from_value_rowids(x.values, x.value_rowids(), x.nrows(), validate=False).to_tensor(),
        x.to_sparse(),
        raw.RaggedGather(
            params_nested_splits=x.nested_row_splits,
            params_dense_values=x.flat_values,
            indices=[[2, 0, 2], [1, 1, 0]],
            OUTPUT_RAGGED_RANK=x.ragged_rank + 1,
        ),
    ]


ragged_case("ragged-strings", moves, strings(*"abcde"), np.array([0, 3, 3, 5, 5], np.int32))
ragged_case("ragged-nested", moves, floats(6, 2), np.array([0, 1, 1, 4]), np.array([0, 2, 2, 5, 6]))
ragged_case("ragged-empty", lambda x: [x.to_tensor(), x.to_sparse()], floats(0), np.array([0, 0, 0]))
ragged_case(
    "ragged-rows",
    lambda x: [
        raw.RaggedFillEmptyRows(value_rowids=x.value_rowids(), values=x.values, nrows=x.nrows(), default_value=-1),
        raw.RaggedBincount(splits=x.row_splits, values=x.values, size=3, weights=tf.cast(x.values, tf.float32)),
        *(
            cross([x, tf.constant([["p", "q"]] * 4), tf.strings.as_string(x).to_sparse()])
            for cross in (tf.ragged.cross, lambda inputs: tf.ragged.cross_hashed(inputs, 1000))
        ),
    ],
    np.array([2, 2, 0, 5, 1]),
    np.array([0, 3, 3, 5, 5]),
)


def mapped(x):
    spec = tf.RaggedTensorSpec(x.shape[1:], x.dtype, x.ragged_rank - 1)
    rows = tf.map_fn(lambda row: tf.concat([row, row], 0), x, fn_output_signature=spec)
    whole = raw.RaggedTensorToVariant(
        rt_nested_splits=x.nested_row_splits, rt_dense_values=x.flat_values, batched_input=False
    )
    ranks = {"input_ragged_rank": -1, "output_ragged_rank": x.ragged_rank + 2}
    return rows, raw.RaggedTensorFromVariant(encoded_ragged=tf.stack([[whole] * 2] * 3), Tvalues=x.dtype, **ranks)


ragged_case("ragged-mapped", mapped, strings(*"abcde"), np.array([0, 3, 3, 5, 5]))
ragged_case("ragged-mapped-nested", mapped, floats(6, 2), np.array([0, 1, 1, 4]), np.array([0, 2, 2, 5, 6]))
case(
    "ragged-range",
    lambda starts, limits, reals: flat(
        [
            tf.ragged.range(starts, limits, 2),
            tf.ragged.range(limits, starts, -3, row_splits_dtype=tf.int32),
            tf.ragged.range(reals[0], reals, 0.1),
        ]
    ),
    np.array([0, 5, -3, 2**60]),
    np.array([7, 2, -3, 2**60 + 3]),
    np.array([0.5, 1.25, -1], np.float32),
)
