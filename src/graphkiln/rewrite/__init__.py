"""Stage 4: make the graph cheaper without changing its answers, in ways that suit every back end."""

from onnx_ir import Graph

from graphkiln.rewrite import affine, layout, padding, reshapes
from graphkiln.rewrite.driver import apply_rules

RULES = (*layout.RULES, *reshapes.RULES, *affine.RULES, *padding.RULES)


def simplify(graph: Graph) -> None:
    apply_rules(graph, RULES)
