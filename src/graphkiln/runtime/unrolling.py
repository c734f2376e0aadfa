"""Which loops an accelerator may write out round by round, so that they join the work around them.

Only those with a fixed number of rounds. With a free one, each new length would take seconds to prepare, so
`loop_blocks` cuts such a loop into fixed ones.
"""

import math

from onnx_ir import Node, Value

from graphkiln.errors import ModelError
from graphkiln.ir import groups
from graphkiln.ir.bodies import LOOP, bodies, carried_count
from graphkiln.ir.counting import fixed_rounds
from graphkiln.ir.replay import rebuild
from graphkiln.ir.values import operands, shape_of

# Written out, a round takes the GPU a few microseconds. With only smaller matrices, the CPU is about as quick.
SMALLEST_MATRIX = 2**16  # elements
MOST_NODES = 12_000  # they take seconds to prepare, for each batch size
_NODES_IN_A_CELL = 16
_PROBE_SIZE = 100_003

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


def changing_shapes(loop: Node) -> set[Value]:
    """The inputs of its body whose shapes change between rounds.

    A state that is broadcast with another input's mask loses the name of its batch size. Typing a round with one
    number for every free size tells that from a state that grows.
    """
    body, count = bodies(loop)["body"], carried_count(loop)
    pairs = zip(operands(loop)[1:], body.inputs[:count], strict=False)
    suspects = {inner: shape_of(outer) for outer, inner in pairs if shape_of(inner) != shape_of(outer)}
    if not suspects or None in (shapes := [suspects.get(value, shape_of(value)) for value in body.inputs]):
        return set(suspects)
    probes = [tuple(size if isinstance(size, int) else _PROBE_SIZE for size in shape or ()) for shape in shapes]
    try:
        following = rebuild(body, probes).outputs[1 : 1 + count]
    except ModelError:
        return set(suspects)
    return set() if list(map(shape_of, following)) == probes[:count] else set(suspects)


def is_layer_of(node: Node, elements: int) -> bool:
    """Whether it is a convolution, or multiplies by a matrix that is known to have at least this size."""
    if node.op_type != "MatMul" and node.op_type not in groups.RECURRENT:
        return node.op_type in groups.CONVOLUTIONS
    shapes = (shape_of(value) or () for value in operands(node)[:3])
    return max(math.prod(size for size in shape if isinstance(size, int)) for shape in shapes) >= elements
