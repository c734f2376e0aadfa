"""Which tensors a caller feeds and fetches: by signature, or by name."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphkiln.errors import AmbiguityError, ModelError, listing, suggestion
from graphkiln.formats.tensors import TfType, decode_shape
from graphkiln.signature import TensorSpec
from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import Endpoint, Ref
from graphkiln.tfgraph.specs import stated_spec

Endpoints = dict[str, Endpoint]

_DEFAULT_SIGNATURES = ("serving_default", "default")  # the second is a Hub module's


def signature_names(meta_graph: Any) -> list[str]:
    # Names such as __saved_model_init_op are TensorFlow's own.
    return sorted(name for name in meta_graph.signature_def if not name.startswith("__"))


def default_signature(meta_graph: Any) -> str | None:
    offered = signature_names(meta_graph)
    return offered[0] if len(offered) == 1 else next((name for name in _DEFAULT_SIGNATURES if name in offered), None)


def of_signature(graph: FlatGraph, meta_graph: Any, name: str | None) -> tuple[Endpoints, Endpoints]:
    offered = signature_names(meta_graph)
    name = default_signature(meta_graph) if name is None else name
    if name is None:
        raise AmbiguityError(f"The model has no default signature. Choose one of {listing(offered)} with --signature.")
    if name not in offered:
        raise ModelError(f"The model has no signature {name!r}. Its signatures are {listing(offered)}.")
    signature = meta_graph.signature_def[name]
    inputs = described(signature.inputs)
    for key, endpoint in inputs.items():
        # Old signatures state a shape that they do not know as a scalar; the placeholder knows better.
        if not (endpoint.spec and endpoint.spec.shape) and (own := to_feed(graph, str(endpoint.ref))).spec:
            inputs[key] = own
    return inputs, described(signature.outputs)


def described(tensors: Mapping[str, Any]) -> Endpoints:
    """One side of a signature. A sparse or other composite tensor goes as its parts: `KEY/values`, or `KEY/0`."""
    endpoints = {}
    for key, info in sorted(tensors.items()):
        if info.HasField("coo_sparse"):
            for part in ("indices", "values", "dense_shape"):
                endpoints[f"{key}/{part}"] = Endpoint(Ref.parse(getattr(info.coo_sparse, f"{part}_tensor_name")))
        elif info.HasField("composite_tensor"):
            endpoints |= described({f"{key}/{at}": each for at, each in enumerate(info.composite_tensor.components)})
        else:
            element = TfType.numbered(info.dtype)
            shape = decode_shape(info.tensor_shape) if info.HasField("tensor_shape") else None
            spec = TensorSpec(element.numpy, shape) if element.is_array else None
            endpoints[key] = Endpoint(Ref.parse(info.name), spec)
    return endpoints


def to_fetch(graph: FlatGraph, name: str) -> Endpoint:
    ref = Ref.parse(name)
    if ref.node not in graph.definitions:
        raise ModelError(f"The graph has no node {ref.node!r}.{suggestion(ref.node, graph.definitions)}")
    return Endpoint(ref)


def to_feed(graph: FlatGraph, name: str) -> Endpoint:
    ref = to_fetch(graph, name).ref
    return Endpoint(ref, stated_spec(graph.as_written(ref.node), ref.port))


def chosen(graph: FlatGraph, offered: Endpoints, names: Sequence[str], *, fed: bool) -> Endpoints:
    """Endpoints for keys of the signature or names of nodes, keyed as the caller wrote them."""
    try:
        return {name: offered.get(name) or (to_feed if fed else to_fetch)(graph, name) for name in names}
    except ModelError as error:
        raise ModelError(f"{error} The signature has {listing(offered)}." if offered else str(error)) from None
