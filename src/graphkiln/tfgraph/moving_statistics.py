"""Recognise the updates that keep batch norm's moving statistics. They tell which variable stands for which tensor."""

from collections.abc import Iterable
from dataclasses import dataclass

from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import Node, Ref
from graphkiln.tfgraph.tracing import COPY_OPS, SWITCH_OPS, VARIABLE_OPS, behind, node_of, operands, variable_behind

BATCH_NORM_OPS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")

_ASSIGN_OPS = ("Assign", "AssignVariableOp")
_SUBTRACT_OPS = ("AssignSub", "AssignSubVariableOp")
UPDATE_OPS = (*_ASSIGN_OPS, *_SUBTRACT_OPS)

_SAME_VALUES = COPY_OPS | SWITCH_OPS | {"Cast", "Reshape"}


@dataclass(frozen=True)
class Update:
    node: Node
    variable: Node
    followed: Ref
    """What the variable follows, as the update is given it."""
    statistic: Ref
    """The mean or variance of the batch that is behind that."""


def find_updates(graph: FlatGraph, nodes: Iterable[Node]) -> list[Update]:
    assignments = [
        (node, variable)
        for node in nodes
        if node.op in UPDATE_OPS and len(node.inputs) == 2 and (variable := variable_behind(graph, node.inputs[0]))
    ]
    updates = {}
    for node, variable in assignments:
        for followed in _followed(graph, node, variable):
            if statistic := _statistic(graph, followed):
                updates[node.name] = Update(node, variable, followed, statistic)
    # With `zero_debias`, a hidden variable follows the batch, and the one to use is a multiple of it.
    hidden = {name: each for each in updates.values() for name in (each.node.name, each.variable.name)}
    for node, variable in assignments:
        values = node.inputs if node.op in _ASSIGN_OPS else operands(graph, node.inputs[1], "Sub")
        quotient = operands(graph, values[1], "Div", "RealDiv") if values else []
        if quotient and (biased := hidden.get(behind(graph, quotient[0], _SAME_VALUES)[0].node)):
            updates.pop(biased.node.name, None)
            updates[node.name] = Update(node, variable, biased.followed, biased.statistic)
    return list(updates.values())


def statistics_beside(graph: FlatGraph, norm: Node) -> list[Node]:
    """The moving mean and variance of a fused batch norm, where it is given them or they share its weights' scope."""
    given = [variable_behind(graph, ref) for ref in norm.inputs[3:5]]
    if all(given):
        return list(filter(None, given))
    for weight in filter(None, (variable_behind(graph, ref) for ref in norm.inputs[1:3])):
        scope = weight.name[: weight.name.rfind("/") + 1]
        found = [node_of(graph, Ref(scope + name)) for name in ("moving_mean", "moving_variance")]
        if all(node.op in VARIABLE_OPS for node in found):
            return found
    return []


def _followed(graph: FlatGraph, update: Node, variable: Node) -> list[Ref]:
    """The candidates for `s` in `v -= (v - s) * k`, in `v = v * k + s * (1 - k)`, and in `v = s` after a fused op."""

    def has_variable(refs: list[Ref]) -> bool:
        return any(variable_behind(graph, ref) is variable for ref in refs)

    value = update.inputs[1]
    if update.op in _SUBTRACT_OPS:
        differences = (operands(graph, factor, "Sub") for factor in operands(graph, value, "Mul"))
        return [pair[1] for pair in differences if has_variable(pair[:1])]
    terms = [operands(graph, term, "Mul") for term in operands(graph, value, "Add", "AddV2")]
    if terms:
        return terms[1] if has_variable(terms[0]) else terms[0] if has_variable(terms[1]) else []
    return [value] if behind(graph, value, _SAME_VALUES | {"Mul"})[1].op in BATCH_NORM_OPS else []


def _statistic(graph: FlatGraph, followed: Ref) -> Ref | None:
    """Optimisers and averaged weights have updates of the same form, but follow something else."""
    ref, node = behind(graph, followed, _SAME_VALUES | {"Mul"})  # the factor is Bessel's correction
    if node.op in BATCH_NORM_OPS:
        return ref if ref.port in (1, 2) else None
    ref, node = behind(graph, followed, _SAME_VALUES - {"Reshape"})
    reduction = behind(graph, ref, COPY_OPS | {"Cast", "Squeeze"})[1]
    scopes = node.name.split("/")[:-1]
    if any(scope.startswith("gradient") for scope in scopes) or node.op == "Const":
        return None
    # The extremes are for fake quantisation. Before TensorFlow 1.2, `tf.nn.moments` was made of sums.
    old_moments = any(scope.startswith("moments") for scope in scopes)
    return ref if old_moments or reduction.op in ("Max", "Maximum", "Mean", "Min", "Minimum") else None
