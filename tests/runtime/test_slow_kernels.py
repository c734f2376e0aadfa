"""The rules that steer around ONNX Runtime's slow kernels, on matches and on near misses."""

import numpy as np
import pytest

from graphkiln.ir.values import shape_of
from graphkiln.runtime.cpu.kernel_gaps import runnable
from graphkiln.runtime.cpu.slow_kernels import with_fast_kernels
from tests.ops.table import floats
from tests.support.answers import assert_same
from tests.support.graphs import tensorflow_answers, trace

tf = pytest.importorskip("tensorflow")

X, COLOURS = floats(2, 16, 3), floats(3)
X[0, 0], X[0, 1] = (np.nan, np.inf, -np.inf), 0


def nodes_for(function, tmp_path):
    traced = trace(function, [X], [[None, 16, 3]])
    engine = traced.load(tmp_path, device="cpu")
    assert_same(engine.run({"x0": X})["y0"], tensorflow_answers(traced, [X])[0])
    return {node.op_type: node for node in with_fast_kernels(runnable(engine.executor.plan.graph))}


@pytest.mark.parametrize(
    ("constant", "shape"),
    [(COLOURS, (16, 3)), (COLOURS[None, None, None], (1, 1, 16, 3)), (floats(16, 1), (16, 1)), (floats(1), (1,))],
)
def test_only_a_constant_for_each_colour_is_repeated_along_the_row(tmp_path, constant, shape):
    assert shape_of(nodes_for(lambda x: x / constant, tmp_path)["Div"].inputs[1]) == shape


@pytest.mark.parametrize(
    ("function", "is_relu"),
    [
        (lambda x: tf.where(x > 0, x, COLOURS * x), True),
        (lambda x: tf.where(x > 0, x, x * x), False),
        (lambda x: tf.where(x > 0, x, np.float32([np.inf, 1, 1]) * x), False),
        (lambda x: tf.where(x > 1, x, COLOURS * x), False),
        (lambda x: tf.where(x > 0, x, COLOURS * -x), False),
        (lambda x: tf.where(x > 0, x, floats(2, 1, 1, 1) * x), True),
    ],
)
def test_only_a_parametric_relu_loses_its_where(tmp_path, function, is_relu):
    assert ("Where" not in nodes_for(function, tmp_path)) == is_relu
