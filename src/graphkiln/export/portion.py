"""What of a model other runtimes can take: no host ops, and no strings."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from onnx_ir import Graph, Node, Value

from graphkiln.errors import UnsupportedError, counted, listing
from graphkiln.ir import Builder, Model, groups
from graphkiln.ir.bodies import bodies
from graphkiln.ir.effects import ASSERT
from graphkiln.ir.lineage import name_of, name_tensors, upstream, with_bodies
from graphkiln.ir.replay import copy_as_typed, copy_with_bodies, cut, replay
from graphkiln.ir.values import HOST, constant_of, dtype_of, operands, origin, shape_of, spec_of
from graphkiln.signature import STRING, Signature, TensorSpec


@dataclass(frozen=True)
class Part:
    model: Model
    sources: list[Value]
    """The values of the whole model that its inputs stand for."""

    def __str__(self) -> str:
        sides = (self.model.signature.inputs, self.model.signature.outputs)
        return "takes {} and gives {}".format(*(", ".join(f"{key!r} {side[key]}" for key in side) for side in sides))


def without_checks(model: Model) -> tuple[Model, list[str]]:
    """ONNX has no assertion. Also gives a note on those that were left out."""
    names = dict.fromkeys(origin(node) for node in model.graph.all_nodes() if node.op_type == ASSERT)
    notes = [f"Left out {counted(names, 'check')} of the data, since ONNX has no assertion: {listing(names, 3)}."]
    return replace(model, graph=_unchecked(model.graph)), notes if names else []


def _unchecked(graph: Graph) -> Graph:
    def visit(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        if node.op_type == ASSERT:
            return [op.constant(True)]
        if any(value.is_graph_output() for value in node.outputs):
            return list(filter(None, inputs))  # `finish` adds these nodes again
        return copy_with_bodies(op, node, inputs, _unchecked) if bodies(node) else copy_as_typed(op, node, inputs)

    op = Builder()
    copies = {value: op.input(dtype_of(value), shape_of(value)) for value in graph.inputs}
    replay(op, graph, copies, visit)
    return op.finish(copies[value] for value in graph.outputs)


def host_work(model: Model) -> str:
    """A clause on what only graphkiln can run, or nothing."""
    nodes = [node for node in model.graph.all_nodes() if not bodies(node) and _is_on_host(node)]
    nodes = [node for node in nodes if node.domain == HOST] or nodes
    work = {node.op_type if node.domain else "work on strings": origin(node) for node in reversed(nodes)}
    return ", ".join(f"{kind} (at {name!r})" for kind, name in reversed(work.items()))


def _is_on_host(node: Node) -> bool:
    has_strings = any(dtype_of(value) == STRING for value in (*operands(node), *node.outputs))
    return has_strings or node.domain == HOST or any(map(_is_on_host, with_bodies(node)[1:]))


def largest_part(model: Model) -> Part:
    """Of the stretches between host ops, the one with the most layers. Tensors at a cut have TensorFlow's names."""
    graph, hosted = model.graph, set(filter(_is_on_host, model.graph))
    depths: dict[Node | None, int] = {None: 0}
    work = Counter[int]()
    for node in graph:
        depths[node] = max((depths[each.producer()] for each in operands(node)), default=0) + (node in hosted)
        if node not in hosted and not any(value.is_graph_output() for value in node.outputs):
            work[depths[node]] += sum(len(graph) if each.op_type in groups.HEAVY else 1 for each in with_bodies(node))
    if not work:
        raise UnsupportedError(f"All of this model's work is in ops that ONNX lacks: {host_work(model)}.")
    [(depth, _)] = work.most_common(1)
    stretch = dict.fromkeys(node for node in graph if node not in hosted and depths[node] == depth)
    made = (value for node in stretch for value in node.outputs)
    results = [each for each in made if each.is_graph_output() or any(use.node not in stretch for use in each.uses())]
    # What needs no host op at all is worked out inside, and does not cross the cut.
    nodes = dict.fromkeys(node for node in upstream(graph, results) if node in stretch or not depths[node])
    nodes = dict.fromkeys(upstream(nodes, results))  # type: ignore[arg-type]
    read = dict.fromkeys(value for node in nodes for value in operands(node) if constant_of(value) is None)
    sources = [value for value in read if value.producer() not in nodes]

    name_tensors(graph, list(model.signature.inputs))
    specs = [*model.signature.inputs.items(), *model.signature.outputs.items()]
    ends = dict(zip((*graph.inputs, *graph.outputs), specs, strict=True))

    def named(values: Sequence[Value]) -> dict[str, TensorSpec]:
        found: dict[str, TensorSpec] = {}
        for value in values:
            name, spec = ends.get(value) or (name_of(value), spec_of(value))
            found[unused_name(name, found)] = spec
        return found

    return Part(Model(cut(nodes, sources, results), Signature(named(sources), named(results))), sources)


def with_distinct_names(model: Model) -> tuple[Model, list[str]]:
    """ONNX has one space of names for inputs and outputs."""
    inputs, outputs = model.signature.inputs, model.signature.outputs
    names = {name: unused_name(name, {*inputs, *outputs}) if name in inputs else name for name in outputs}
    notes = [
        f"Output {old!r} is named {new!r}, since an input has its name." for old, new in names.items() if old != new
    ]
    return replace(model, signature=Signature(inputs, dict(zip(names.values(), outputs.values(), strict=True)))), notes


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name
