"""Guess the outputs of a model that does not state them."""

import re
from collections.abc import Sequence
from typing import Any

from graphkiln.errors import AmbiguityError, listing
from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import FEEDER_OPS, PLACEHOLDER_OPS, Node, Ref, ancestry
from graphkiln.tfgraph.tracing import VARIABLE_OPS

# Ops that nothing consumes in many graphs, and that are no model's answer.
_NEVER_OUTPUTS = re.compile(
    r"Assert|NoOp|Save(Slices|V2)?|(Resource)?(Assign|(Sparse)?Apply|Scatter(Add|Sub|Update))\w*|\w*Summary(V2)?"
    r"|(Queue|Outfeed|Infeed)\w+|(Initialize|Lookup)Table(Import|FromTextFile)?(V2)?|TPU(Replicate|Compilation)\w*"
    r"|MakeIterator|IteratorToStringHandle|\w*IsInitialized\w*|IsVariableInitialized|Enter|Exit|Switch|ReadVariableOp"
)
_BACKWARD_PASS = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_COMPARISONS = re.compile(r"\w*CrossEntropyWithLogits|CTCLoss(V2)?|Equal|InTopK(V2)?|Mul|SquaredDifference|Sub")
_SIZE_OPS = ("Rank", "Shape", "ShapeN", "Size")


def likely_outputs(graph: FlatGraph) -> list[str]:
    """The nodes that nothing consumes. In a graph that has variables, only one of its forward pass, or an error."""
    nodes = {name: _outline(definition) for name, definition in graph.definitions.items()}
    consumed = {name for node in nodes.values() for name in (*node.after, *(ref.node for ref in node.inputs))}
    ends = [node for node in nodes.values() if node.name not in consumed and node.inputs]
    names = [node.name for node in ends if not _NEVER_OUTPUTS.fullmatch(node.op)]
    if any(node.op in VARIABLE_OPS for node in nodes.values()):
        forward, compared = _forward_pass(ancestry(lambda name: nodes.get(name) or Node(name, ""), nodes))
        names = [name for name in names if name in forward and not _is_scalar(graph, name)]
        if len(names or compared) > 1:
            raise AmbiguityError(
                "This is a training graph, and its outputs are not obvious. The likely ones are "
                f"{listing(dict.fromkeys([*names, *compared]), 12)}. Name those that you want with --outputs."
            )
        names = names or compared
    if not names:
        raise AmbiguityError("The graph has no node that looks like an output. Name its outputs with --outputs.")
    return names


def _outline(definition: Any) -> Node:
    inputs = [Ref.parse(text) for text in definition.input if not text.startswith("^")]
    return Node(
        definition.name, definition.op, inputs, after=[text[1:] for text in definition.input if text[:1] == "^"]
    )


def _forward_pass(nodes: Sequence[Node]) -> tuple[set[str], list[str]]:
    """The nodes that follow from both data and weights but not from labels, and those compared with labels."""
    by_name = {node.name: node for node in nodes}
    sources: dict[str, frozenset[Ref]] = {}
    weighted, past_loss, compared = set(), set(), []

    def sources_of(ref: Ref) -> frozenset[Ref]:
        is_source = by_name[ref.node].op in (*PLACEHOLDER_OPS, *FEEDER_OPS)
        return frozenset([ref]) if is_source else sources.get(ref.node, frozenset())

    for node in nodes:
        if node.op in _SIZE_OPS:
            continue
        sources[node.name] = frozenset().union(*map(sources_of, node.inputs))
        if node.op in VARIABLE_OPS or any(ref.node in weighted for ref in node.inputs):
            weighted.add(node.name)
        if _BACKWARD_PASS.search(node.name) or any(ref.node in past_loss for ref in node.inputs):
            past_loss.add(node.name)
        elif _COMPARISONS.fullmatch(node.op):
            answers = [ref for ref in node.inputs if ref.node in weighted and sources_of(ref)]
            labels = [ref for ref in node.inputs if ref.node not in weighted and sources_of(ref)]
            if len(answers) == 1 and labels and not sources_of(labels[0]) & sources_of(answers[0]):
                answer = by_name[answers[0].node]
                if node.op != "Mul" or answer.op in ("Log", "LogSoftmax"):  # other products are masks
                    past_loss.add(node.name)
                    while answer.op in ("Cast", "Log", "Reshape") and by_name[answer.inputs[0].node] is not answer:
                        answer = by_name[answer.inputs[0].node]
                    compared.append(answer.name)
    return {name for name in weighted - past_loss if sources.get(name)}, list(dict.fromkeys(compared))


def _is_scalar(graph: FlatGraph, name: str) -> bool:
    return graph[name].attrs.get("_output_shapes") == ((),)
