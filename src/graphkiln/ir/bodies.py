"""Nodes that hold graphs. Unlike ONNX's own, they list every value that a body reads among their inputs.

    If(predicate, *captured) -> (*results)                  each of two branches: (*captured) -> (*results)
    Loop(go, *carried, *captured) -> (*carried, *stacked)   body: (*carried, *captured) -> (go, *carried, *rows)

So a body is a graph like any other, and any pass over graphs applies to it.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx_ir import AttributeType, Graph, Node, Value

from graphkiln.ir.values import dtype_of, operands, shape_of

CONTROL = "graphkiln.control"
IF, LOOP = "If", "Loop"


def bodies(node: Node) -> dict[str, Graph]:
    if node.domain != CONTROL:
        return {}
    return {name: each.as_graph() for name, each in node.attributes.items() if each.type == AttributeType.GRAPH}


def carried_count(loop: Node) -> int:
    return loop.attributes["carried"].as_int()


def results_of(graph: Graph) -> list[Value]:
    """What each output is a copy of."""
    ends = [end for value in graph.outputs if (end := value.producer())]
    assert len(ends) == len(graph.outputs)
    return [operands(end)[0] for end in ends]


def no_rows(stacked: Value) -> np.ndarray:
    """What a loop of no rounds gives for one of its stacked outputs."""
    shape = [size if isinstance(size, int) else 0 for size in (shape_of(stacked) or ())[1:]]
    return np.zeros((0, *shape), dtype_of(stacked))


def bodies_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """At any depth, each before those within it."""
    for body in (each.g for node in graph.node for each in node.attribute if each.HasField("g")):
        yield body
        yield from bodies_in(body)


def standardize(graph: onnx.GraphProto, outer: Mapping[str, str] | None = None) -> None:
    """Turn these nodes into ONNX's, whose bodies refer to the values around them by name."""
    outer = outer or {}
    for node in graph.node:
        if outer:
            node.input[:] = [outer.get(name, name) for name in node.input]
        if node.domain != CONTROL:
            continue
        node.domain = ""
        carried = sum(each.i for each in node.attribute)
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if not attribute.HasField("g"):
                del node.attribute[index]
                continue
            captured = (value.name for value in attribute.g.input[carried:])
            standardize(attribute.g, dict(zip(captured, node.input[1 + carried :], strict=True)))
            del attribute.g.input[carried:]
        del node.input[1 + carried :]
        if node.op_type == LOOP:
            node.input.insert(0, "")  # no limit on the number of rounds
            for label, element in (("go", onnx.TensorProto.BOOL), ("round", onnx.TensorProto.INT64)):
                value = onnx.helper.make_tensor_value_info(f"{node.name}_{label}", element, ())
                node.attribute[0].g.input.insert(0, value)
