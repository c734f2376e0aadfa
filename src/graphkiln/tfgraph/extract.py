"""Cut the inference graph out of a model."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from graphkiln.errors import InputError, ModelError, UnsupportedError, counted, listing
from graphkiln.formats.source import Source
from graphkiln.tfgraph import endpoints, tensorrt, training
from graphkiln.tfgraph.endpoints import Endpoints
from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import FEEDER_OPS, PLACEHOLDER_OPS, Endpoint, InferenceGraph, Node, Ref
from graphkiln.tfgraph.likely import likely_outputs
from graphkiln.tfgraph.resources import with_resources
from graphkiln.tfgraph.restore import AVERAGE_SUFFIX, Averages
from graphkiln.tfgraph.specs import stated_spec

_SAVER_INPUT = "saver_filename"  # in every SavedModel of TensorFlow 2's kind


def extract(
    source: Source,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    moving_averages: bool = False,
) -> InferenceGraph:
    """`inputs` and `outputs` are keys of the signature or names of nodes. Those not given are found."""
    graph = FlatGraph(source.meta_graph.graph_def)
    feeds, fetches = _endpoints(graph, source, inputs, outputs, signature)
    nodes, feeds, changes = _cut(graph, feeds, fetches, is_training=source.kind == "checkpoint")
    fed = {endpoint.ref for endpoint in feeds.values()}
    fetches = {key: end if end.ref in fed else replace(end, ref=graph.resolve(end.ref)) for key, end in fetches.items()}

    averages = Averages(source.variables, use=moving_averages) if source.variables else None
    source = replace(source, variables=averages)
    nodes, resources = with_resources(nodes, graph, source)
    result = InferenceGraph(nodes, feeds, fetches, resources)
    changes += _about_collections(graph, source)
    result.changes = changes + _about_averages(averages.found if averages else (), moving_averages, source)
    return result


def _endpoints(
    graph: FlatGraph, source: Source, inputs: Sequence[str] | None, outputs: Sequence[str] | None, signature: str | None
) -> tuple[Endpoints, Endpoints]:
    offered_inputs: Endpoints = {}
    offered_outputs: Endpoints = {}
    by_node = outputs and all(Ref.parse(name).node in graph.definitions for name in (*(inputs or ()), *outputs))
    offered = endpoints.signature_names(source.meta_graph)
    if signature is not None or endpoints.default_signature(source.meta_graph) or (offered and not by_node):
        offered_inputs, offered_outputs = endpoints.of_signature(graph, source.meta_graph, signature)
    elif not outputs and _SAVER_INPUT in graph.definitions:
        raise UnsupportedError(
            "The SavedModel has no signature, so only TensorFlow's Python can call it. Load it there, and save it "
            "again with tf.saved_model.save(model, folder, signatures=...)."
        )
    feeds = endpoints.chosen(graph, offered_inputs, inputs or list(offered_inputs), fed=True)
    names = outputs or list(offered_outputs) or likely_outputs(graph)
    return feeds, endpoints.chosen(graph, offered_outputs, names, fed=False)


def _cut(
    graph: FlatGraph, feeds: Endpoints, fetches: Endpoints, *, is_training: bool
) -> tuple[list[Node], Endpoints, list[str]]:
    """The nodes from `feeds` to `fetches`, the feeds themselves if none were given, and what had to change."""
    fed, roots = {end.ref for end in feeds.values()}, [end.ref for end in fetches.values()]
    nodes = graph.needed(roots, fed)
    edits = []
    if is_training:
        edits = training.to_inference(graph, nodes, fed)
    elif feeds and (unfed := _unfed(nodes, roots, fed)):
        edits = training.settle_unfed(graph, nodes, {ref.node for ref in unfed})
    nodes = graph.needed(roots, fed) if edits else nodes

    if unfed := _unfed(nodes, roots, fed):
        # An iterator or a queue may have placeholders of its own, which go with it.
        nodes = graph.needed(roots, fed.union(unfed))
        used = {*roots, *(ref for node in nodes for ref in node.inputs)}
        found = sorted(used.intersection(unfed))
        if found and feeds:
            raise ModelError(f"The outputs also depend on {listing(map(str, found))}, which must be among the inputs.")
        feeds = feeds or {str(ref): Endpoint(ref, stated_spec(graph[ref.node], ref.port)) for ref in found}
    return nodes, feeds, _about_cuts(graph, feeds) + edits


def _unfed(nodes: Sequence[Node], roots: Sequence[Ref], fed: Collection[Ref]) -> set[Ref]:
    """The tensors that nothing gives unless the caller does."""
    sources = {node.name for node in nodes if node.op in PLACEHOLDER_OPS or node.op in FEEDER_OPS}
    used = (*roots, *(ref for node in nodes for ref in node.inputs), *map(Ref, sources))
    return {ref for ref in used if ref.node in sources and ref not in fed}


def _about_cuts(graph: FlatGraph, feeds: Endpoints) -> list[str]:
    changes = [
        f"Cut the graph at {key!r}: the caller now gives what its {op} gave."
        for key, end in feeds.items()
        if (op := getattr(graph.definitions.get(end.ref.node), "op", "")) in FEEDER_OPS
    ]
    if any(op.startswith("TPU") for op in graph.unwrapped.values()):
        changes.append("Unwrapped TPU replication: the engine does the work of one replica.")
    if engines := [name for name, op in graph.unwrapped.items() if op == tensorrt.ENGINE_OP]:
        changes.append(f"Recovered the graph from {counted(engines, 'TF-TRT engine')}: {listing(engines, 3)}.")
    return changes


def _about_collections(graph: FlatGraph, source: Source) -> list[str]:
    """TensorFlow refuses a whole graph for one stale entry, although inference reads none of these."""
    return [
        f"Ignored the collection {key!r}, which names the missing {listing(missing, 2)}."
        for key, collection in sorted(source.meta_graph.collection_def.items())
        if (missing := [name for name in collection.node_list.value if Ref.parse(name).node not in graph.definitions])
    ]


def _about_averages(averaged: Collection[str], wanted: bool, source: Source) -> list[str]:
    if wanted and not averaged:
        raise InputError(f"The model has no moving averages: no weight has a saved twin named NAME{AVERAGE_SUFFIX}.")
    weights = counted(averaged, "weight")
    if wanted:
        return [f"Took the moving averages of {weights}."]
    hint = f"Took the weights as they were last trained. For the moving averages of {weights}, use --moving-averages."
    return [hint] if averaged and source.kind == "checkpoint" else []
