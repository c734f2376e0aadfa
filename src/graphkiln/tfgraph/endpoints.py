"""Which tensors a caller feeds and fetches: by signature, by name, or found in the graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphkiln.errors import ModelError, UnsupportedError, listing, suggestion
from graphkiln.formats.tensors import TfType, decode_shape
from graphkiln.signature import TensorSpec
from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import Endpoint, Node, Ref

Endpoints = dict[str, Endpoint]

DEFAULT_SIGNATURE = "serving_default"
PLACEHOLDER_OPS = ("Placeholder", "PlaceholderV2")

# Ops that nothing consumes in many graphs, and that are no model's answer.
_NEVER_OUTPUTS = {"Assert", "Assign", "AssignVariableOp", "Const", "NoOp", "SaveV2", *PLACEHOLDER_OPS}


def signature_names(meta_graph: Any) -> list[str]:
    # Names such as __saved_model_init_op are TensorFlow's own.
    return sorted(name for name in meta_graph.signature_def if not name.startswith("__"))


def of_signature(graph: FlatGraph, meta_graph: Any, name: str | None) -> tuple[Endpoints, Endpoints]:
    offered = signature_names(meta_graph)
    if name is None:
        name = offered[0] if len(offered) == 1 else DEFAULT_SIGNATURE
    if name not in offered:
        raise ModelError(f"The model has no signature {name!r}. Its signatures are {listing(offered)}.")
    signature = meta_graph.signature_def[name]
    inputs = _described(signature.inputs)
    for key, endpoint in inputs.items():
        # Old signatures state a shape that they do not know as a scalar; the placeholder knows better.
        if endpoint.spec and endpoint.spec.shape == () and (own := named(graph, [str(endpoint.ref)]).popitem()[1]).spec:
            inputs[key] = own
    return inputs, _described(signature.outputs)


def _described(tensors: Mapping[str, Any]) -> Endpoints:
    endpoints = {}
    for key, info in sorted(tensors.items()):
        if not info.name:
            raise UnsupportedError(f"The signature's {key!r} is a sparse or composite tensor, which is not supported.")
        element = TfType.numbered(info.dtype)
        shape = decode_shape(info.tensor_shape) if info.HasField("tensor_shape") else None
        endpoints[key] = Endpoint(Ref.parse(info.name), TensorSpec(element.numpy, shape) if element.is_array else None)
    return endpoints


def named(graph: FlatGraph, names: Sequence[str]) -> Endpoints:
    """Endpoints for node names, keyed as the caller wrote them."""
    endpoints = {}
    for name in names:
        ref = Ref.parse(name)
        if ref.node not in graph.definitions:
            raise ModelError(f"The graph has no node {ref.node!r}.{suggestion(ref.node, graph.definitions)}")
        endpoints[name] = Endpoint(ref, stated_spec(graph[ref.node], ref.port))
    return endpoints


def stated_spec(node: Node, port: int = 0) -> TensorSpec | None:
    """The type and shape of a placeholder."""
    element = node.attrs.get("dtype")
    if port or node.op not in (*PLACEHOLDER_OPS, "PlaceholderWithDefault") or not isinstance(element, TfType):
        return None
    return TensorSpec(element.numpy, node.attrs.get("shape"))


def likely_outputs(graph: FlatGraph) -> list[str]:
    """The nodes that nothing consumes."""
    consumed = {Ref.parse(text.lstrip("^")).node for node in graph.definitions.values() for text in node.input}
    ends = [node for node in graph.definitions.values() if node.name not in consumed and node.input]
    names = [node.name for node in ends if node.op not in _NEVER_OUTPUTS and not node.op.endswith("Summary")]
    if not names:
        raise ModelError("The graph has no node that looks like an output. Name its outputs with --outputs.")
    return names
