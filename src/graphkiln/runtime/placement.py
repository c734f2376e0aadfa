"""Decide where each node runs, and why."""

from dataclasses import dataclass

from onnx_ir import Graph, Node, Value

from graphkiln.ir import groups
from graphkiln.ir.values import HOST, constant_of, operands, optional_operand, shape_of
from graphkiln.runtime.backend import Accelerator

CPU = "cpu"
PYTHON = "host"


@dataclass(frozen=True)
class Placement:
    where: str
    """`CPU`, `PYTHON`, or an accelerator's name."""
    why: str = ""
    """For a node that is not on the fastest device at hand."""


def place(graph: Graph, accelerator: Accelerator | None) -> dict[Node, Placement]:
    placements = {}
    sizes: set[Value] = set()  # these follow from the shapes of the inputs alone
    erratic: set[Value] = set()  # the shapes of these change with the data, so kernels built for one are not used again
    for node in graph:
        inputs = operands(node)
        if node.domain == HOST:
            placement = Placement(PYTHON, "it runs in Python")
        elif accelerator is None:
            placement = Placement(CPU)
        elif any(value not in sizes and constant_of(value) is None for value in geometry_operands(node)):
            placement = Placement(CPU, "the shape of its result depends on the data")
        elif node.op_type not in groups.HEAVY and erratic.intersection(inputs):
            placement = Placement(CPU, "the shape of its input depends on the data")
        elif _computes_sizes(node, sizes):
            placement = Placement(accelerator.name)  # it is worked out when kernels are built for a shape
            sizes.update(node.outputs)
        elif objection := accelerator.objection(node):
            placement = Placement(CPU, objection)
        else:
            placement = Placement(accelerator.name)
        placements[node] = placement
        if placement.why and (placement.where == PYTHON or erratic.intersection(inputs) or _sized_by_data(node)):
            erratic.update(value for value in node.outputs if _has_free_inner_size(value))
    return placements


def geometry_operands(node: Node) -> list[Value]:
    """The inputs whose values must be known before kernels can be built."""
    indices = () if node.domain else groups.SHAPE_OPERANDS.get(node.op_type, ())
    return [value for index in indices if (value := optional_operand(node, index)) is not None]


def _computes_sizes(node: Node, sizes: set[Value]) -> bool:
    inputs = operands(node)
    if any(value.dtype is None or value.dtype.is_string() for value in (*inputs, *node.outputs)):
        return False
    if node.op_type in ("Shape", "Size"):
        return True
    plain = node.op_type not in groups.RANDOM and not any(
        each.is_ref() or "GRAPH" in each.type.name for each in node.attributes.values()
    )
    return plain and all(value in sizes or constant_of(value) is not None for value in inputs)


def _sized_by_data(node: Node) -> bool:
    return bool(geometry_operands(node)) or node.op_type in ("Compress", "If", "Loop", "NonZero", "Unique")


def _has_free_inner_size(value: Value) -> bool:
    shape = shape_of(value)
    return shape is None or not all(isinstance(size, int) for size in shape[1:])
