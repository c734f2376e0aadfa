"""Turn variables into constants, with their values from the checkpoint."""

from graphkiln.errors import ModelError, UnsupportedError, listing
from graphkiln.formats.source import Source
from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import Node
from graphkiln.tfgraph.restore import SavedValues
from graphkiln.tfgraph.tracing import VARIABLE_OPS


def freeze(nodes: list[Node], graph: FlatGraph, source: Source) -> list[Node]:
    variables = [node.name for node in nodes if node.op in VARIABLE_OPS]
    if not variables:
        return nodes
    if source.variables is None:
        raise ModelError(
            f"The graph is not frozen: it has no values for the variables {listing(variables)}. "
            "Give the SavedModel or the frozen graph instead."
        )
    saved = SavedValues(graph, source)
    if unsaved := [name for name in variables if name not in saved]:
        raise UnsupportedError(f"The variables {listing(unsaved)} are not restored from the model's checkpoint.")
    frozen = {name: Node(name, "Const", attrs={"value": saved.read(name)}) for name in variables}
    return [frozen.get(node.name, node) for node in nodes]
