"""Turn variables into constants, with their values from the checkpoint."""

import numpy as np

from graphkiln.errors import ModelError, UnsupportedError, listing
from graphkiln.formats.source import Source
from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import Node, Ref

_VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")
_ASSIGN_OPS = ("Assign", "AssignVariableOp")


def freeze(nodes: list[Node], graph: FlatGraph, source: Source) -> list[Node]:
    variables = [node.name for node in nodes if node.op in _VARIABLE_OPS]
    if not variables:
        return nodes
    if source.variables is None:
        raise ModelError(
            f"The graph is not frozen: it has no values for the variables {listing(variables)}. "
            "Give the SavedModel or the frozen graph instead."
        )
    keys = _checkpoint_keys(graph, source.meta_graph.saver_def.restore_op_name)
    if unsaved := [name for name in variables if name not in keys]:
        raise UnsupportedError(f"The variables {listing(unsaved)} are not restored from the model's checkpoint.")
    frozen = {name: Node(name, "Const", attrs={"value": source.variables.read(keys[name])}) for name in variables}
    return [frozen.get(node.name, node) for node in nodes]


def _checkpoint_keys(graph: FlatGraph, restore_op: str) -> dict[str, str]:
    """Each variable's key in the checkpoint.

    Names need not match keys, and in TensorFlow 2 they never do. The graph's own restore op pairs the two in
    every version, so this follows what it would do.
    """
    keys = {}
    for node in graph.needed([Ref.parse(restore_op)] if restore_op else []):
        if node.op in _ASSIGN_OPS and len(node.inputs) == 2:
            variable, value = (_behind_identities(graph, ref) for ref in node.inputs)
            restore = graph[value.node]
            if restore.op == "RestoreV2" and len(restore.inputs) == 3:
                names = graph[_behind_identities(graph, restore.inputs[1]).node].attrs.get("value")
                if isinstance(names, np.ndarray) and value.port < names.size:
                    keys[variable.node] = bytes(names.flat[value.port]).decode(errors="replace")
    return keys


def _behind_identities(graph: FlatGraph, ref: Ref) -> Ref:
    seen = set()
    while (node := graph[ref.node]).op == "Identity" and node.inputs and ref not in seen:
        seen.add(ref)
        ref = node.inputs[0]
    return ref
