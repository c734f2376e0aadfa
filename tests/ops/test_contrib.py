"""Ops that today's TensorFlow lacks. The answers are those of `tf.contrib` in TensorFlow 1.15.5."""

import numpy as np
import pytest

from graphkiln.formats.schemas import tensorflow as pb
from tests.support.answers import assert_same
from tests.support.graphs import Traced

_TYPES = {"float32": 1, "int32": 3}
TOKENS = [[[6, 4], [5, 1], [2, 4]], [[6, 1], [1, 2], [5, 6]], [[5, 2], [3, 5], [6, 3]], [[5, 4], [5, 3], [5, 6]]]
PARENTS = [[[0, 0], [0, 1], [1, 1]], [[1, 1], [0, 0], [0, 1]], [[1, 1], [1, 1], [1, 0]], [[1, 1], [0, 0], [1, 0]]]
BEAMS = [[[4, 4], [5, 5], [6, 6]], [[1, 1], [1, 2], [6, 6]], [[2, 2], [6, 6], [6, 6]], [[5, 4], [6, 6], [6, 6]]]
RAMP = np.arange(12, dtype=np.float32).reshape(1, 3, 4, 1)
SHEARED = [[1.5, 2.75, 3.75, 4.75], [6.25, 7.25, 8.25, 6.75], [4.375, 4.875, 5.375, 1.375]]

CASES = {
    **dict.fromkeys(
        ["GatherTree", "Addons>GatherTree"], (list(map(np.int32, [TOKENS, PARENTS, [9, 2, 0], 6])), {}, np.int32(BEAMS))
    ),
    **dict.fromkeys(
        ["Resampler", "Addons>Resampler"],
        (
            [RAMP + 1, np.float32([[[0.5, 1.25], [-0.5, 0], [3.5, 2.5], [4, 1]]])],
            {},
            np.float32([[[6.5], [0.5], [3], [0]]]),
        ),
    ),
    "ImageProjectiveTransform": (
        [RAMP, np.float32([[1, 0.5, -0.25, 0, 1, 0.5, 0, 0]])],
        {"interpolation": {"s": b"BILINEAR"}},
        np.float32(SHEARED).reshape(1, 3, 4, 1),
    ),
}


@pytest.mark.parametrize("op_type", CASES)
def test_answers_are_tensorflows(op_type, tmp_path):
    arrays, attrs, want = CASES[op_type]
    graph, names = pb.GraphDef(), [f"x{index}" for index in range(len(arrays))]
    for name, array in zip(names, arrays, strict=True):
        graph.node.add(name=name, op="Placeholder", attr={"dtype": {"type": _TYPES[array.dtype.name]}})
    graph.node.add(name="y", op=op_type, input=names, attr=attrs)
    assert_same(*Traced(graph.SerializeToString(), names, ["y"]).run(tmp_path, arrays, device="cpu"), want)
