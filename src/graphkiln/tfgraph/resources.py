"""Find a graph's tables and changing variables, and the nodes that give them their first values.

Loading a SavedModel, TensorFlow restores the checkpoint and then runs the init op. The setup does as much of both
as the outputs need. A variable that neither the init op nor the outputs write is simply a constant.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.formats.assets import Assets, asset_paths
from graphkiln.formats.source import Source
from graphkiln.formats.tensors import TfType, encode_tensor
from graphkiln.signature import STRING
from graphkiln.tfgraph.endpoints import described, signature_names
from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import Node, Ref, Resources, ancestry
from graphkiln.tfgraph.restore import SavedValues, shared_identity
from graphkiln.tfgraph.tracing import SWITCH_OPS, VARIABLE_OPS, behind
from graphkiln.tfgraph.variables import freeze


def both_versions(*ops: str) -> tuple[str, ...]:
    return tuple(op + version for op in ops for version in ("", "V2"))


_CHANGES = "Add Max Min Sub Update".split()
TABLES = (*both_versions("HashTable", "MutableHashTable", "MutableHashTableOfTensors"), "MutableDenseHashTableV2")
_MAKERS = frozenset({*VARIABLE_OPS, "TemporaryVariable", *TABLES})
_IMPORTS = both_versions("LookupTableImport")
_FILLS = both_versions("InitializeTable", "InitializeTableFromTextFile", "LookupTableImport")
_ASSIGNS = ("Assign", "AssignVariableOp")
SCATTERS = tuple(f"{kind}Scatter{change}" for kind in ("", "Resource") for change in (*_CHANGES, "Mul"))
ND_SCATTERS = tuple(f"{kind}ScatterNd{change}" for kind in ("", "Resource") for change in _CHANGES)
WRITERS = frozenset(
    {*_ASSIGNS, *_FILLS, *SCATTERS, *ND_SCATTERS, *both_versions("LookupTableInsert"), "LookupTableRemoveV2"}
    | {"AssignAdd", "AssignAddVariableOp", "AssignSub", "AssignSubVariableOp", "CountUpTo", "ResourceCountUpTo"}
    | {"ResourceStridedSliceAssign", "StridedSliceAssign"}
)
"""Each changes what its first input stands for."""

# A write to a TensorFlow 1 variable gives that variable.
_PASSING = {*SWITCH_OPS, *WRITERS, "Enter", "Identity", "Merge", "RefEnter", "RefIdentity", "_SwitchN"}
_INIT_SIGNATURE = "__saved_model_init_op"


def with_resources(nodes: list[Node], graph: FlatGraph, source: Source) -> tuple[list[Node], Resources]:
    """`nodes` with constants in place of the variables that never change, and all else that they start from."""
    assets, changed = Assets(source.path), list(_targets(graph, nodes))
    # Freezing leaves the updates of moving averages in place, with constants for their variables.
    frozen = {node.name: node.attrs.get("value") for node in changed if node.op == "Const"}
    thawed = {name: value for name, value in frozen.items() if isinstance(value, np.ndarray)}
    nodes = [_variable_like(node.name, thawed[node.name]) if node.name in thawed else node for node in nodes]
    written = frozenset(map(shared_identity, changed))
    initializing = _initialization(graph, source, nodes)
    set_up = written.union(map(shared_identity, _targets(graph, initializing)))

    everything = list({node.name: node for node in (*initializing, *nodes)}.values())
    saved = SavedValues(graph, source)
    assigned = set(map(shared_identity, _targets(graph, (node for node in everything if node.op in _ASSIGNS))))
    makers: list[Node] = []
    constant: list[Node] = []
    for node in (node for node in everything if node.op in _MAKERS):
        is_made = node.op not in VARIABLE_OPS or node.name in thawed or shared_identity(node) in assigned
        (makers if is_made or (shared_identity(node) in set_up and node.name in saved) else constant).append(node)

    values = {node.name: saved.read(node.name) for node in makers if _is_saved(node, saved) and node.name not in thawed}
    setup = [
        *graph.needed(ref for node in makers for ref in node.inputs),
        *(replace(node, after=[]) for node in makers),
        *(node for name, value in (values | thawed).items() for node in _writing(name, "AssignVariableOp", value)),
        *_restored_tables(graph, source, saved, makers),
    ]
    names = {node.name for node in setup}
    setup += [node for node in initializing if node.name not in names]
    constants = {node.name: node for node in (*freeze(constant, graph, source), *_asset_constants(source))}
    nodes, setup = ([constants.get(node.name, node) for node in each] for each in (nodes, setup))
    passing = {shared_identity(node) for node in makers if node.op == "TemporaryVariable"}
    shared = written.intersection(_of_other_signatures(graph, source, nodes)) if written else written
    return nodes, Resources(assets, setup, written, written - passing, shared)


def _of_other_signatures(graph: FlatGraph, source: Source, nodes: Sequence[Node]) -> Iterator[str]:
    own = {node.name for node in nodes}
    for name in signature_names(source.meta_graph):
        with suppress(ModelError):  # one that cannot be loaded shares nothing
            ends = [graph.resolve(end.ref) for end in described(source.meta_graph.signature_def[name].outputs).values()]
            if not own.issuperset(ref.node for ref in ends):
                yield from (shared_identity(node) for node in graph.needed(ends) if node.op in _MAKERS)


def _is_saved(node: Node, saved: SavedValues) -> bool:
    return node.op in VARIABLE_OPS and node.name in saved


def _targets(graph: FlatGraph, nodes: Iterable[Node]) -> Iterator[Node]:
    """What makes the variable or table that each writer among `nodes` changes."""
    return (behind(graph, node.inputs[0], _PASSING)[1] for node in nodes if node.op in WRITERS and node.inputs)


def _variable_like(name: str, value: np.ndarray) -> Node:
    return Node(name, "VariableV2", attrs={"shape": value.shape, "dtype": TfType.numbered(encode_tensor(value).dtype)})


def _initialization(graph: FlatGraph, source: Source, nodes: Sequence[Node]) -> list[Node]:
    """The steps that write to what `nodes` read, or to what those steps read."""
    wanted = {shared_identity(node) for node in nodes if node.op in _MAKERS}
    if not wanted:
        return []

    def writes(name: str) -> set[str]:
        return set(map(shared_identity, _targets(graph, graph.needed([Ref(name)]))))

    steps = {name: writes(name) for name in _steps_of(graph, _init_ops(source.meta_graph))}
    # A frozen graph or a checkpoint has no init op, but may still hold the nodes that fill its tables.
    covered = set().union(*steps.values(), map(shared_identity, _targets(graph, nodes)))
    if tables := {shared_identity(node) for node in nodes if node.op.startswith("HashTable")} - covered:
        fills = (name for name, definition in graph.definitions.items() if definition.op in _FILLS)
        steps |= {name: keys for name in fills if (keys := writes(name) & tables)}
    while True:
        needed = graph.needed(Ref(name) for name, keys in steps.items() if keys & wanted)
        read = {shared_identity(node) for node in needed if node.op in _MAKERS}
        if read <= wanted:
            return needed
        wanted |= read


def _init_ops(meta_graph: Any) -> list[str]:
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return [output.name for output in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    keys = [key for key in ("saved_model_main_op", "legacy_init_op") if key in meta_graph.collection_def]
    return [name for key in keys[:1] for name in meta_graph.collection_def[key].node_list.value]


def _steps_of(graph: FlatGraph, init_ops: Sequence[str]) -> list[str]:
    """A NoOp is only a group of steps."""

    def members(name: str) -> Node:
        return graph[name] if graph[name].op == "NoOp" else Node(name, graph[name].op)

    return [node.name for node in ancestry(members, [Ref.parse(name).node for name in init_ops]) if node.op != "NoOp"]


def _restored_tables(graph: FlatGraph, source: Source, saved: SavedValues, makers: Sequence[Node]) -> Iterator[Node]:
    tables = {shared_identity(node): node.name for node in makers if node.op in TABLES}
    restore_op = source.meta_graph.saver_def.restore_op_name
    if not tables or not restore_op or source.variables is None:
        return
    for node in (node for node in graph.needed([Ref.parse(restore_op)]) if node.op in _IMPORTS):
        places = list(filter(None, map(saved.place_of, node.inputs[1:])))
        if len(places) == 2 and (table := tables.pop(shared_identity(next(_targets(graph, [node]))), None)):
            yield from _writing(table, node.op, *(source.variables.read(*place) for place in places))


def _writing(target: str, op: str, *values: np.ndarray) -> list[Node]:
    # No node of a real graph has a colon in its name.
    operands = [Node(f"{target}:saved{at}", "Const", attrs={"value": value}) for at, value in enumerate(values)]
    return [*operands, Node(f"{target}:restore", op, [Ref(target), *(Ref(node.name) for node in operands)])]


def _asset_constants(source: Source) -> Iterator[Node]:
    for tensor, path in asset_paths(source.meta_graph).items():
        yield Node(Ref.parse(tensor).node, "Const", attrs={"value": np.array(path.encode(), STRING)})
