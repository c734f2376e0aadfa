"""Cut the inference graph out of a model."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln.errors import ModelError, listing
from graphkiln.formats.source import Source
from graphkiln.tfgraph import endpoints
from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import Endpoint, InferenceGraph, Ref
from graphkiln.tfgraph.variables import freeze


def extract(
    source: Source,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
) -> InferenceGraph:
    """`inputs` and `outputs` are keys of the signature or names of nodes. Those not given are found."""
    graph = FlatGraph(source.meta_graph.graph_def)
    offered_inputs: endpoints.Endpoints = {}
    offered_outputs: endpoints.Endpoints = {}
    by_node = inputs and outputs and all(Ref.parse(name).node in graph.definitions for name in (*inputs, *outputs))
    offered = endpoints.signature_names(source.meta_graph)
    has_default = len(offered) == 1 or endpoints.DEFAULT_SIGNATURE in offered
    if signature is not None or has_default or (offered and not by_node):
        offered_inputs, offered_outputs = endpoints.of_signature(graph, source.meta_graph, signature)

    fetches = _choose(graph, offered_outputs, outputs or list(offered_outputs) or endpoints.likely_outputs(graph))
    feeds = _choose(graph, offered_inputs, inputs or list(offered_inputs))
    fed = {endpoint.ref for endpoint in feeds.values()}
    nodes = graph.needed([endpoint.ref for endpoint in fetches.values()], fed)

    unfed = [node.name for node in nodes if node.op in endpoints.PLACEHOLDER_OPS]
    if unfed and feeds:
        raise ModelError(f"The outputs also depend on {listing(unfed)}, which must be among the inputs.")
    feeds |= {name: Endpoint(Ref(name), endpoints.stated_spec(graph[name])) for name in sorted(unfed)}
    nodes = [node for node in nodes if node.op not in endpoints.PLACEHOLDER_OPS]
    fetches = {key: end if end.ref in fed else replace(end, ref=graph.resolve(end.ref)) for key, end in fetches.items()}
    return InferenceGraph(freeze(nodes, graph, source), feeds, fetches)


def _choose(graph: FlatGraph, offered: endpoints.Endpoints, names: Sequence[str]) -> endpoints.Endpoints:
    try:
        return {name: offered.get(name) or endpoints.named(graph, [name])[name] for name in names}
    except ModelError as error:
        raise ModelError(f"{error} The signature has {listing(offered)}." if offered else str(error)) from None
