"""Which loops an accelerator may write out round by round, so that they join the work around them.

Only those with a fixed number of rounds. With a free one, each new length would take seconds to prepare.
"""

import math

from onnx_ir import Node

from graphkiln.ir import groups
from graphkiln.ir.bodies import LOOP, bodies
from graphkiln.ir.counting import fixed_rounds
from graphkiln.ir.values import operands, shape_of

# Written out, a round takes the GPU a few microseconds. With only smaller matrices, the CPU is about as quick.
SMALLEST_MATRIX = 2**16  # elements
MOST_NODES = 12_000  # they take seconds to prepare, for each batch size
_NODES_IN_A_CELL = 16

UNCOUNTED = "it would stay on the GPU if its rounds were a fixed number; if they follow a length, fix that with --shape"
TOO_LONG = f"it would stay on the GPU if all its rounds together had at most {MOST_NODES:,} nodes"
MIXED = "it would stay on the GPU if each op in it could run there, on shapes that do not change"


def is_worth_unrolling(node: Node) -> bool:
    layers = bodies(node)["body"] if node.op_type == LOOP else [node] * (node.op_type in groups.RECURRENT)
    return any(is_layer_of(each, SMALLEST_MATRIX) for each in layers)


def obstacle(node: Node) -> str:
    """What is wrong with the number of rounds of a loop or a recurrent op, if anything is."""
    if node.op_type == LOOP:
        rounds, nodes = fixed_rounds(node), len(bodies(node)["body"])
    else:
        rounds, nodes = (shape_of(operands(node)[0]) or [None])[0], _NODES_IN_A_CELL  # type: ignore[assignment]
        nodes *= 1 + (node.attributes.get_string("direction") == "bidirectional")
    if not isinstance(rounds, int) or not rounds:
        return UNCOUNTED
    return TOO_LONG if rounds * nodes > MOST_NODES else ""


def is_layer_of(node: Node, elements: int) -> bool:
    """Whether it is a convolution, or multiplies by a matrix that is known to have at least this size."""
    if node.op_type != "MatMul" and node.op_type not in groups.RECURRENT:
        return node.op_type in groups.CONVOLUTIONS
    shapes = (shape_of(value) or () for value in operands(node)[:3])
    return max(math.prod(size for size in shape if isinstance(size, int)) for shape in shapes) >= elements
