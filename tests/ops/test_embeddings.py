"""The shortcuts through feature columns, on matches and on near misses."""

import numpy as np
import pytest

import graphkiln
from tests.ops.table import floats
from tests.support.answers import assert_same
from tests.support.graphs import tensorflow_answers, trace

tf = pytest.importorskip("tensorflow")

TABLE = floats(6, 2)
IDS = np.array([[4, 0, 4], [0, 0, 0], [0, -1, 0], [5, 1, 0], [0, 0, 0]])


def ops_of(function, array, tmp_path):
    """Those of the engine, after it has given TensorFlow's answers for the batch and for its first row."""
    traced = trace(function, [array], [[None, *array.shape[1:]]])
    engine = traced.load(tmp_path, device="cpu")
    for batch in (array, array[:1]):
        answers = engine.run({"x0": batch})
        for name, want in zip(traced.outputs, tensorflow_answers(traced, [batch]), strict=True):
            assert_same(answers[name], want)
    return {node.op_type for node in engine.model.graph}


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("default", [None, 3])
def test_a_safe_lookup_needs_no_host_op(tmp_path, combiner, default):
    def looked_up(x):
        return tf.nn.safe_embedding_lookup_sparse(TABLE, tf.sparse.from_dense(x), combiner=combiner, default_id=default)

    assert not {"FillEmptyRows", "SparseReshape", "Unique"} & ops_of(looked_up, IDS, tmp_path)


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_a_safe_lookup_with_weights_drops_those_that_are_not_positive(tmp_path, combiner):
    def looked_up(x):
        ids = tf.sparse.from_dense(x)
        weights = ids.with_values(tf.cast(ids.values, tf.float32) - 4)
        return tf.nn.safe_embedding_lookup_sparse(TABLE, ids, weights, combiner=combiner, default_id=3)

    assert "SparseReshape" not in ops_of(looked_up, IDS, tmp_path)


@pytest.mark.parametrize(
    ("indices", "ids", "message"),
    [([[0, 0]], [6], "out of"), ([[3, 0]], [1], "out of"), ([[0, 0]], [1, 2], "do not fit")],
)
def test_a_lookup_of_no_sound_sparse_tensor_is_refused(tmp_path, indices, ids, message):
    def total(indices, ids):
        y = tf.sparse.fill_empty_rows(tf.SparseTensor(indices, ids, [3, 2]), 0)[0]
        return tf.sparse.segment_sum(TABLE, y.values, y.indices[:, 0])

    arrays = [np.array(indices), np.array(ids)]
    with pytest.raises(graphkiln.InputError, match=message):
        trace(total, arrays, [[None, 2], [None]]).run(tmp_path, arrays, device="cpu")


def filled(x, default=2):
    return tf.sparse.fill_empty_rows(tf.sparse.from_dense(abs(x)), default)[0]


@pytest.mark.parametrize(
    "total",
    [
        lambda x: tf.sparse.segment_sum(TABLE, (y := filled(x)).values, y.indices[:, 0], num_segments=9),
        lambda x: tf.sparse.segment_sum(TABLE, (y := filled(x)).values // 2, y.indices[:, 0]),
        lambda x: tf.sparse.segment_sum(TABLE, (y := filled(x, x[0, 0])).values, y.indices[:, 0]),
        lambda x: tf.sparse.segment_sum(TABLE, (y := filled(x[:, :1])).values, y.indices[:, 1]),
        lambda x: tf.sparse.segment_sum(TABLE, (y := filled(abs(x) % 5 + 1, 6)).values, y.indices[:, 0]),
    ],
)
def test_other_uses_of_filled_rows_keep_them(tmp_path, total):
    assert "FillEmptyRows" in ops_of(total, IDS, tmp_path)


@pytest.mark.parametrize(
    "pick",
    [
        lambda distinct, places: (tf.gather(TABLE, distinct // 2), places),
        lambda distinct, places: (tf.gather(TABLE, distinct), places[::-1]),
        lambda distinct, places: (tf.gather(TABLE.T, distinct, axis=1), places // 2),
    ],
)
def test_other_uses_of_distinct_ids_keep_them(tmp_path, pick):
    def total(x):
        return tf.sparse.segment_sum(*pick(*tf.unique(x[:, 0])), tf.zeros_like(x[:, 0]))

    assert "Unique" in ops_of(total, IDS, tmp_path)


@pytest.mark.parametrize(("target", "is_kept"), [((-1, 3), False), ((3, -1), True)])
def test_only_a_sparse_reshape_that_moves_nothing_goes(tmp_path, target, is_kept):
    def reshaped(x):
        y = tf.sparse.from_dense(x)
        return tf.raw_ops.SparseReshape(input_indices=y.indices, input_shape=y.dense_shape, new_shape=target)

    assert ("SparseReshape" in ops_of(reshaped, IDS, tmp_path)) == is_kept


def examples(*rows):
    features = ({"a": {"int64_list": {"value": row}}} if row else {} for row in rows)
    return np.array([tf.train.Example(features={"feature": each}).SerializeToString() for each in features], object)


def padded(x, extra_rows=0, change=lambda values: values):
    y = tf.io.parse_example(x, {"a": tf.io.VarLenFeature(tf.int64)})["a"]
    rows = y.dense_shape[0] + extra_rows if extra_rows else y.dense_shape[0]
    return tf.sparse.to_dense(tf.SparseTensor(y.indices, change(y.values), [rows, 2]), -1)


@pytest.mark.parametrize(
    ("options", "op_type"), [({}, "PadRows"), ({"extra_rows": 1}, "SparseToDense"), ({"change": abs}, "SparseToDense")]
)
def test_only_a_feature_as_it_was_parsed_is_padded_unchecked(tmp_path, options, op_type):
    assert op_type in ops_of(lambda x: padded(x, **options), examples([1, -2], [], [3]), tmp_path)


def test_a_feature_that_is_too_long_to_pad_is_refused(tmp_path):
    batch = examples([1, 2, 3], [4])  # as many values as there is room for
    with pytest.raises(graphkiln.InputError, match=r"the index \[0, 2\] is out of range"):
        trace(padded, [batch], [[None]]).run(tmp_path, [batch], device="cpu")
