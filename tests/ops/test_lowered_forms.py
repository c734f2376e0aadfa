"""What is left of the spellings that would be slow if they were run as they are written."""

from collections import Counter

import pytest

from graphkiln.formats.locate import locate
from graphkiln.formats.source import read_source
from graphkiln.ir.values import attributes
from graphkiln.ops import lower
from graphkiln.rewrite import simplify
from graphkiln.tfgraph import extract
from tests.ops import table
from tests.support.graphs import trace

pytest.importorskip("tensorflow")


def nodes_of(name, is_free, folder):
    case = table.cases()[name]
    traced = trace(case.function, case.arrays, case.free if is_free else None)
    (folder / "model.pb").write_bytes(traced.graph_def)
    model = lower(extract(read_source(locate(folder), None), inputs=traced.inputs, outputs=traced.outputs))
    simplify(model.graph)
    return list(model.graph)


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize(
    ("name", "dilations"),
    [
        ("unequal", [2, 3]),
        ("valid", [2, 2]),
        ("depthwise", [2, 2]),
        ("1d", [1, 4]),
        ("3d", [2, 1, 3]),
        ("with-bias", [2, 2]),
    ],
)
def test_space_to_batch_ends_as_one_dilated_convolution(name, dilations, is_free, tmp_path):
    nodes = nodes_of(f"dilated-{name}", is_free, tmp_path)
    assert [list(attributes(node)["dilations"]) for node in nodes if node.op_type == "Conv"] == [dilations]
    assert {node.op_type for node in nodes} <= {"Conv", "Identity", "Relu", "Squeeze", "Transpose", "Unsqueeze"}


def test_gelu_is_one_op(tmp_path):
    counts = Counter(node.op_type for node in nodes_of("gelu", True, tmp_path))
    assert counts["Gelu"] >= 1
    assert counts["Exp"] == 0


def test_a_complex_product_stays_in_the_engine(tmp_path):
    """The host only takes the inputs apart and puts the outputs together."""
    nodes = nodes_of("complex-moves", True, tmp_path)
    assert {node.op_type for node in nodes if node.domain} == {"Complex", "ComplexParts"}
