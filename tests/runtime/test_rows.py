"""A batch is padded or joined to another only if this proof holds, so a wrong yes is a silent wrong answer."""

import numpy as np
import pytest

from graphkiln.ir import Builder
from graphkiln.runtime.buckets import bucket_for, buckets_between
from graphkiln.runtime.executor import Executor
from graphkiln.runtime.rows import rows_stay_apart

WEIGHTS = np.arange(16, dtype=np.float32).reshape(4, 4) / 16


def batch(op, x):
    return op.Shape(x, end=1)


APART = {
    "dense": lambda op, x: op.Softmax(op.MatMul(x, WEIGHTS), axis=-1),
    "attention": lambda op, x: op.MatMul(op.MatMul(x, op.Transpose(x, perm=[0, 2, 1])), x),
    "folded into the batch": lambda op, x: op.reshape(op.MatMul(op.reshape(x, [-1, 4]), WEIGHTS), op.Shape(x)),
    "time-major": lambda op, x: op.ReduceSum(op.Transpose(x, perm=[1, 0, 2]), [0], keepdims=0),
    "tiled embedding": lambda op, x: op.Add(x, op.Tile(WEIGHTS[None, :3], op.Concat(batch(op, x), [1, 1], axis=0))),
}
MIXED = {
    "batch statistics": lambda op, x: op.Sub(x, op.ReduceMean(x, [0])),
    "softmax over rows": lambda op, x: op.Softmax(x, axis=0),
    "reversed": lambda op, x: op.Slice(x, [-1], [-(2**62)], [0], [-1]),
    "first row": lambda op, x: op.Add(x, op.Slice(x, [0], [1], [0])),
    "rotated": lambda op, x: op.Concat(op.Slice(x, [1], [2**62], [0]), op.Slice(x, [0], [1], [0]), axis=0),
    "scaled by the batch": lambda op, x: op.Div(x, op.cast(batch(op, x), np.float32)),
    "numbered": lambda op, x: op.Add(
        x, op.reshape(op.cast(op.Range(0, op.Squeeze(batch(op, x)), 1), "f4"), [-1, 1, 1])
    ),
    "scrambled": lambda op, x: op.reshape(op.Transpose(x, perm=[1, 0, 2]), op.Shape(x)),
    "pairs": lambda op, x: op.MatMul(op.MatMul(y := op.ReduceSum(x, [1], keepdims=0), op.Transpose(y, perm=[1, 0])), y),
    "running sum": lambda op, x: op.CumSum(x, np.int64(0)),
}


@pytest.mark.parametrize("name", APART | MIXED)
def test_the_proof_agrees_with_the_answers(name):
    op = Builder()
    graph = op.finish([(APART | MIXED)[name](op, op.input(np.dtype(np.float32), ["batch", 3, 4]))])
    run, x = Executor(graph, None), np.random.default_rng(0).random((4, 3, 4), np.float32)
    singly = np.concatenate([run([row[None]])[0] for row in x])
    assert np.allclose(run([x])[0], singly) == rows_stay_apart(graph, [(3, 4)], [None]) == (name in APART)


def test_buckets():
    assert all(size <= bucket_for(size) < 1.5 * size for size in range(1, 2000))
    assert buckets_between(1, 20) == [1, 2, 3, 4, 6, 8, 12, 16, 20]
