"""Put one node in the place of the decoding, cropping and resizing of a file, or of a loop that does so to each."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.bodies import CONTROL, LOOP, bodies, carried_count
from graphkiln.ir.builder import remove_unused
from graphkiln.ir.counting import is_counter
from graphkiln.ir.effects import has_effect
from graphkiln.ir.faults import Fault
from graphkiln.ir.lineage import source_of
from graphkiln.ir.replay import copied, cut, needed_for, replay
from graphkiln.ir.values import (
    HOST,
    Dim,
    attributes,
    constant_of,
    dims_of,
    made_by,
    operands,
    origin,
    shape_of,
    spec_of,
)
from graphkiln.runtime.pictures.stacking import can_stack, stacked, with_rows_of
from graphkiln.runtime.pictures.tracing import FixedShape, Sampling, Trace, trace
from graphkiln.signature import Shape

READ_PICTURES = "ReadPictures"
"""It is only in plans, and never saved. It takes a file or a vector of them, and gives a batch."""

_DECODE = "DecodeImage"


def with_batched_pictures(graph: Graph) -> tuple[Graph, dict[Node, Sampling]]:
    """The graph, which is a copy if anything was found, and what each new node does."""
    if not any(node.op_type == _DECODE for node in graph.all_nodes()):
        return graph, {}
    op, found = Builder(copied(graph)), dict[Node, Sampling]()
    for node in list(op.graph):
        if node.op_type == _DECODE:
            found |= _replace_single(op, node)
        elif node.domain == CONTROL and node.op_type == LOOP:
            found |= _replace_map(op, node)
    remove_unused(op.graph)
    return (op.graph, found) if found else (graph, {})


def from_pixels(graph: Graph, shapes: Sequence[Shape | None]) -> tuple[Graph, list[Shape | None]]:
    """The graph and the shapes of its inputs, with a batch of pixels for each input whose files are only read."""
    inputs, shapes, readers = list(graph.inputs), list(shapes), []
    for index, files in enumerate(graph.inputs):
        if len(users := files.consumers()) == 1 and users[0].op_type == READ_PICTURES and not is_single(users[0]):
            readers.append(users[0])
            inputs[index] = pixels = users[0].outputs[0]
            shapes[index] = spec_of(pixels).shape
    return cut((node for node in graph if node not in readers), inputs, graph.outputs) if readers else graph, shapes


def _replace_single(op: Builder, decode: Node) -> dict[Node, Sampling]:
    if not (found := trace(op.graph, decode, {})):
        return {}
    op.before = decode
    reader, batch = _read(op, found, operands(decode)[0], 1, is_single=True)
    found.result.replace_all_uses_with(op.reshape(batch, list(found.shape)))
    op.graph.remove(found.nodes, safe=True)
    return {reader: found.sampling}


def _replace_map(op: Builder, loop: Node) -> dict[Node, Sampling]:
    body, carried = bodies(loop)["body"], carried_count(loop)
    stacks, rows = loop.outputs[carried:], list(map(source_of, body.outputs[1 + carried :]))
    decodes = [node for node in body if node.op_type == _DECODE]
    if len(decodes) != 1 or not stacks or any(value.uses() for value in loop.outputs[:carried]):
        return {}
    stated = {row: shape for row, stack in zip(rows, stacks, strict=True) if (shape := _stated_row(stack))}
    files, found = _mapped_over(loop, operands(decodes[0])[0]), trace(body, decodes[0], stated)
    if files is None or found is None or shape_of(files) != (shape_of(stacks[0]) or ())[:1]:
        return {}
    done = set(needed_for(body, found.nodes))
    rest = [node for node in needed_for(body, map(Value.producer, rows)) if node not in done]
    if not can_stack(rest, found.result) or any(has_effect(node) for node in body if node not in done):
        return {}
    if not all(row is found.result or row.producer() in rest for row in rows):
        return {}
    op.before = loop
    reader, batch = _read(op, found, files, dims_of(files)[0], is_single=False)
    replay(op, rest, copies := {found.result: batch}, stacked)
    for stack, row in zip(stacks, rows, strict=True):
        stack.replace_all_uses_with(copies[row])
    op.graph.remove(loop, safe=True)
    return {reader: found.sampling}


def _stated_row(stack: Value) -> FixedShape | None:
    """A list of tensors may state a shape that its loop does not show. A reshape then refuses rows of any other."""
    for reader in stack.consumers():
        if reader.op_type != "Reshape" or not (sizes := made_by(reader.inputs[1], "Concat")):
            continue
        guard, row = made_by(sizes.inputs[0], "Gather"), (shape_of(reader.outputs[0]) or ())[1:]
        choice = guard and made_by(guard.inputs[1], "Where")
        if choice and np.array_equal(constant_of(choice.inputs[2]), Fault.UNEXPECTED_SHAPE.index):  # type: ignore[arg-type]
            return tuple(map(int, row)) if all(isinstance(size, int) for size in row) else None
    return None


def _mapped_over(loop: Node, file: Value) -> Value | None:
    """The tensor of which `file` is the first element in the first round, the second in the second, and so on."""
    body, carried = bodies(loop)["body"], carried_count(loop)
    outer = dict(zip(body.inputs, operands(loop)[1:], strict=True))
    following = dict(zip(body.inputs[:carried], body.outputs[1:], strict=False))
    if not (pick := made_by(file, "Gather", "ListGet")):
        return None
    source, index = operands(pick)[:2]
    if index not in following or not is_counter(outer[index], index, source_of(following[index])):
        return None
    if source not in outer or source in following:
        return None
    return outer[source] if pick.op_type == "Gather" else _unstacked(outer[source])


def _unstacked(items: Value) -> Value | None:
    """The tensor whose rows a list holds, in their order."""
    if not (scatter := made_by(items, "ListScatter")):
        return None
    empty, indices, rows = operands(scatter)
    new, steps = made_by(empty, "ListNew"), made_by(indices, "Range")
    if (known := constant_of(indices)) is not None:
        in_order = np.array_equal(known, np.arange(known.size))
    else:
        in_order = steps is not None and [constant_of(steps.inputs[at]) for at in (0, 2)] == [0, 1]
    return rows if new and in_order and shape_of(indices) == shape_of(rows) else None


def _read(op: Builder, found: Trace, files: Value, count: Dim, *, is_single: bool) -> tuple[Node, Value]:
    """The new node, and the result of the trace for each file."""
    op.origin, shape = origin(found.nodes[0]), (count, *found.sampling.shape)
    types = [(np.dtype(np.float32), shape)]
    [x] = op.emit(READ_PICTURES, [files], {"is_single": is_single}, types=types, domain=HOST)
    reader, last = x.producer(), found.result.producer()
    assert reader and last
    op.origin = origin(last)
    for step in found.later:
        x = step(op, x)
    x = op.Transpose(x, perm=[0, *("yxc".index(axis) + 1 for axis in found.axes.replace("1", ""))])
    return reader, with_rows_of(op, x, found.shape)


def is_single(reader: Node) -> bool:
    return bool(attributes(reader)["is_single"])
