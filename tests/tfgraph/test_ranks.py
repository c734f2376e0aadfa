"""Inputs whose rank the model does not state, as most placeholders before TensorFlow 1.2 do not."""

import pytest

import graphkiln
from graphkiln import InputError
from tests.ops.table import floats, ints
from tests.support.answers import assert_same
from tests.support.graphs import tensorflow_answers, trace

tf = pytest.importorskip("tensorflow")

KERNEL = floats(3, 3, 2, 4)
CASES = {
    "dense": (lambda x: tf.nn.softmax(tf.nn.bias_add(x @ floats(3, 5), floats(5))), [[floats(2, 3)]]),
    "dilated": (lambda x: tf.nn.atrous_conv2d(x, KERNEL, 2, "VALID"), [[floats(2, 7, 8, 2)]]),
    "channels first": (lambda x: tf.nn.bias_add(x, floats(3), "NCHW"), [[floats(2, 3, 3)], [floats(2, 3, 3, 3)]]),
    "one hot": (lambda x: tf.one_hot(x, 4, axis=1), [[ints(3, low=0, high=4)], [ints(2, 3, 2, low=0, high=4)]]),
    "two open operands": (
        lambda a, b: tf.einsum("...ij,...jk->...ki", a, b),
        [[floats(2, 3), floats(3, 4)], [floats(5, 2, 3), floats(3, 4)], [floats(5, 2, 3), floats(6, 1, 3, 4)]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_engine_takes_every_rank_that_tensorflow_does(tmp_path, name):
    function, calls = CASES[name]
    traced = trace(function, calls[0], [None] * len(calls[0]))
    traced.load(tmp_path, device="cpu").save(tmp_path / "model.engine")
    engine = graphkiln.load(tmp_path / "model.engine", device="cpu")
    assert engine.inputs["x0"].shape is None
    for arrays in calls:
        got = engine.run(dict(zip(traced.inputs, arrays, strict=True)))["y0"]
        assert_same(got, tensorflow_answers(traced, arrays)[0])


def test_a_rank_over_the_limit_is_refused_unless_it_is_stated(tmp_path):
    x = ints(1, 2, 1, 2, 1, 1, low=0, high=4)
    traced = trace(CASES["one hot"][0], [x], [None])
    with pytest.raises(InputError, match=r"rank of its input must be one of \[1, 2, 3, 4, 5\], but is.*6"):
        traced.run(tmp_path, [x], device="cpu")
    [got] = traced.run(tmp_path, [x], device="cpu", shapes={"x0": "1x2x1x2x1x1"})
    assert_same(got, tensorflow_answers(traced, [x])[0])
