"""The type and shape of any tensor of a graph, as far as its node states them. That lets a caller feed it."""

import functools
import json
from importlib import resources

from graphkiln.formats.tensors import TfType
from graphkiln.signature import Shape, TensorSpec
from graphkiln.tfgraph.graph import PLACEHOLDER_OPS, Node

MAX_OUTPUTS = 100_000


def stated_spec(node: Node, port: int = 0) -> TensorSpec | None:
    types = _output_types(node)
    if port >= len(types) or not isinstance(element := types[port], TfType) or not element.is_array:
        return None
    return TensorSpec(element.numpy, _shape(node, port))


def _shape(node: Node, port: int) -> Shape | None:
    own = [node.attrs.get("shape")] if node.op in (*PLACEHOLDER_OPS, "PlaceholderWithDefault") else []
    # Before version 1.2, a placeholder's own attribute could not hold a shape with a free size.
    for shapes in (own, node.attrs.get("_output_shapes"), node.attrs.get("output_shapes")):
        shape = shapes[port] if isinstance(shapes, list | tuple) and port < len(shapes) else None
        if isinstance(shape, tuple) and all(isinstance(size, int | None) for size in shape):
            return shape
    return None


def _output_types(node: Node) -> list[object]:
    types: list[object] = []
    for entry in _table().get(node.op, ["dtype" if "T" not in node.attrs else "T"]):
        count_attr, _, entry = entry.rpartition("*")
        type_attr, _, default = entry.partition("=")
        stated, count = node.attrs.get(type_attr, TfType(default)), node.attrs.get(count_attr, 1)
        if not isinstance(count, int) or count > MAX_OUTPUTS:
            break
        types += stated if isinstance(stated, tuple) else [stated] * count
    return types


@functools.cache
def _table() -> dict[str, list[str]]:
    """`tools/list_op_outputs.py` writes the file, and explains its entries."""
    return json.loads(resources.files(__package__).joinpath("output_types.json").read_bytes())
