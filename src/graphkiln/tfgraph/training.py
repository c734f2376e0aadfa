"""Turn a training graph into the inference graph, and say what was changed."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from graphkiln.errors import UnsupportedError, counted, listing
from graphkiln.formats.tensors import TfType
from graphkiln.tfgraph.dropout import Dropout, as_dropout
from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import PLACEHOLDER_OPS, Node, Ref
from graphkiln.tfgraph.moving_statistics import BATCH_NORM_OPS, UPDATE_OPS, Update, find_updates, statistics_beside
from graphkiln.tfgraph.tracing import COPY_OPS, SWITCH_OPS, VARIABLE_OPS, node_of, trail, variable_behind

_FLAG_OPS = {*PLACEHOLDER_OPS, *VARIABLE_OPS, "Const", "PlaceholderWithDefault"}
_FLAG_NAME = re.compile(
    r"((is_?|in_)?(phase_)?train(ing)?(_?(flag|mode|phase|ph|pl|placeholder))?|(keras_)?learning_phase)(_\d+)?", re.I
)
_TO_PREDICATE = COPY_OPS | SWITCH_OPS | {"Cast", "LogicalNot", "Reshape", "Squeeze", "ToBool"}


def to_inference(graph: FlatGraph, nodes: Sequence[Node], fed: Collection[Ref]) -> list[str]:
    """Edit `graph`, of which the outputs need `nodes`. Whatever the caller steers through an input is left to them."""
    assignments = (graph[name] for name, each in graph.definitions.items() if each.op in UPDATE_OPS)
    updates = find_updates(graph, {node.name: node for node in (*assignments, *nodes)}.values())
    needed = {node.name for node in nodes}
    updates = [update for update in updates if needed.intersection([update.statistic.node, update.node.name])]
    flags = _Flags(graph, nodes)
    dropouts = [each for each in _dropouts(graph, nodes) if not flags.guard(each[1].operand)]
    norms = [node for node in nodes if _is_training_norm(node) and not flags.guard(node.inputs[0])]
    unguarded = [update for update in updates if not flags.guard(update.followed)]

    changes = flags.fix([name for name in flags.values if name in needed and Ref(name) not in fed])
    changes += _drop(graph, [each for each in dropouts if not each[1].unknowns.intersection(fed)])
    if not any(Ref(name) in fed for name in flags.values):
        changes += _use_moving_statistics(graph, norms, unguarded, needed)
    return changes + _stop(graph, updates, needed)


def settle_unfed(graph: FlatGraph, nodes: Sequence[Node], unfed: Collection[str]) -> list[str]:
    """For any other model: of the placeholders that the caller left out, do away with those that serve training."""
    flags = _Flags(graph, nodes)
    dropouts = [each for each in _dropouts(graph, nodes) if not flags.guard(each[1].operand)]
    for node in filter(_is_training_norm, nodes):
        flags.guard(node.inputs[0])
    dropouts = [each for each in dropouts if any(ref.node in unfed for ref in each[1].unknowns)]
    return flags.fix([name for name in flags.values if name in unfed]) + _drop(graph, dropouts)


class _Flags:
    """The booleans that choose between training and inference, known by their names or by what they guard."""

    def __init__(self, graph: FlatGraph, nodes: Sequence[Node]) -> None:
        self._graph = graph
        named = (node for node in nodes if _is_flag(node) and _FLAG_NAME.fullmatch(node.name.rpartition("/")[2]))
        self.values = {node.name: False for node in named}
        """The value of each that means inference."""

    def guard(self, operand: Ref) -> bool:
        """Whether a step of training gets `operand` only on one side of a flag. If so, the other side is inference."""
        for ref, switch in trail(self._graph, operand, COPY_OPS | SWITCH_OPS | {"Cast"}):
            if switch.op in SWITCH_OPS and len(switch.inputs) == 2:
                *steps, flag = (node for _, node in trail(self._graph, switch.inputs[1], _TO_PREDICATE))
                if _is_flag(flag):
                    negations = sum(node.op == "LogicalNot" for node in steps)
                    self.values.setdefault(flag.name, (ref.port + negations) % 2 == 0)
                    return True
        return False

    def fix(self, names: Sequence[str]) -> list[str]:
        changes = []
        for name in names:
            flag, value = self._graph[name], self.values[name]
            default = node_of(self._graph, flag.inputs[0]) if flag.inputs else flag
            if not np.array_equal(default.attrs.get("value", []), value):
                self._graph.put(Node(name, "Const", attrs={"value": np.array(value)}, after=flag.after))
                changes.append(f"Set the training flag {name!r} to {str(value).lower()}.")
        return changes


def _is_flag(node: Node) -> bool:
    scalar = not node.attrs.get("shape") and np.size(node.attrs.get("value", 0)) == 1
    return node.op in _FLAG_OPS and node.attrs.get("dtype") == TfType("bool") and scalar


def _is_training_norm(node: Node) -> bool:
    return node.op in BATCH_NORM_OPS and len(node.inputs) == 5 and bool(node.attrs.get("is_training", True))


def _dropouts(graph: FlatGraph, nodes: Sequence[Node]) -> list[tuple[Node, Dropout]]:
    return [(node, dropout) for node in nodes if (dropout := as_dropout(graph, node))]


def _drop(graph: FlatGraph, dropouts: Sequence[tuple[Node, Dropout]]) -> list[str]:
    for node, dropout in dropouts:
        graph.put(Node(node.name, "Identity", [dropout.operand], after=node.after))
    return [f"Removed dropout at {listing((node.name for node, _ in dropouts), 3)}."] if dropouts else []


def _use_moving_statistics(
    graph: FlatGraph, norms: Sequence[Node], updates: Sequence[Update], needed: Collection[str]
) -> list[str]:
    kept_in: dict[Ref, dict[str, Node]] = defaultdict(dict)
    for update in updates:
        kept_in[update.statistic][update.variable.name] = update.variable

    def moving(statistic: Ref) -> Node | None:
        if len(variables := kept_in.get(statistic, {})) > 1:
            raise UnsupportedError(
                f"The batch statistic {str(statistic)!r} has several moving averages, {listing(variables)}, so there "
                "is no telling which is for inference. Export the model in inference mode."
            )
        return next(iter(variables.values()), None)

    switched, left = [], []
    for norm in norms:
        variables = list(filter(None, (moving(Ref(norm.name, port)) for port in (1, 2))))
        if variables := variables if len(variables) == 2 else statistics_beside(graph, norm):
            inputs = [*norm.inputs[:3], *(_read(graph, variable) for variable in variables)]
            graph.put(replace(norm, inputs=inputs, attrs=norm.attrs | {"is_training": False}))
            switched.append(norm.name)
        elif any(variable_behind(graph, ref) for ref in norm.inputs[1:3]):  # LayerNorm's are constants
            left.append(norm.name)
    replaced = []
    for statistic in kept_in:
        # An average of the loss, say, is a record and no part of the model.
        node, variable = graph[statistic.node], moving(statistic)
        if node.op not in BATCH_NORM_OPS and node.name in needed and variable and variable.attrs.get("shape"):
            graph.put(Node(node.name, "Identity", [_read(graph, variable)]))
            replaced.append(node.name)

    changes = []
    if switched:
        changes.append(f"Switched {counted(switched, 'batch norm')} to moving statistics: {listing(switched, 2)}.")
    if replaced:
        changes.append(f"Replaced {counted(replaced, 'batch moment')} by moving averages: {listing(replaced, 2)}.")
    if left:
        changes.append(f"Left batch norm in training mode where it has no moving statistics: {listing(left, 2)}.")
    return changes


def _stop(graph: FlatGraph, updates: Sequence[Update], needed: Collection[str]) -> list[str]:
    """Often a layer's output waits for its update, and fake quantisation takes its range from one."""
    for node in (update.node for update in updates):
        is_reference = not node.op.endswith("VariableOp")
        graph.put(Node(node.name, "Identity", node.inputs[:1]) if is_reference else Node(node.name, "NoOp"))
    stopped = [update.node.name for update in updates if update.node.name in needed]
    return [f"Removed {counted(stopped, 'update')} of moving statistics: {listing(stopped, 2)}."] if stopped else []


def _read(graph: FlatGraph, variable: Node) -> Ref:
    if variable.op != "VarHandleOp":
        return Ref(variable.name)
    return graph.add(f"{variable.name}/read", "ReadVariableOp", [Ref(variable.name)], dtype=variable.attrs.get("dtype"))
