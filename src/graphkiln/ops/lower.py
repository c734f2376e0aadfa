"""Lower a whole inference graph, or list every node that stands in the way."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from onnx_ir import Value

from graphkiln.errors import InputError, ModelError, UnsupportedError, listing
from graphkiln.ir import Model
from graphkiln.ir.values import constant_of, spec_of
from graphkiln.ops.registry import LOWERINGS, Op
from graphkiln.signature import Shape, Signature, TensorSpec, shape_text
from graphkiln.tfgraph import Endpoint, InferenceGraph, Node, Ref


class Refusals:
    """The nodes that could not be lowered, grouped by op type and reason."""

    def __init__(self) -> None:
        self._nodes: dict[str, list[str]] = defaultdict(list)
        self._kind: type[ModelError] = UnsupportedError

    def add(self, node: Node, error: ModelError) -> None:
        self._nodes[f"{node.op}: {error}"].append(node.name)
        if not isinstance(error, UnsupportedError):
            self._kind = ModelError

    def raise_any(self) -> None:
        if count := sum(map(len, self._nodes.values())):
            lines = [f"  {reason}, at {listing(names, limit=len(names))}" for reason, names in self._nodes.items()]
            raise self._kind("\n".join([f"Cannot convert {count} of the model's nodes:", *lines]))


def lower(graph: InferenceGraph, shapes: Mapping[str, Shape] | None = None) -> Model:
    """`shapes` narrows those that the model states for its inputs."""
    shapes = shapes or {}
    if unknown := [name for name in shapes if name not in graph.inputs]:
        raise InputError(f"A shape is given for {listing(unknown)}, but the model takes {listing(graph.inputs)}.")
    inputs = {name: _input_spec(name, endpoint, shapes.get(name)) for name, endpoint in graph.inputs.items()}
    op, refusals = Op(), Refusals()
    values = {graph.inputs[name].ref: op.input(spec.dtype, spec.shape) for name, spec in inputs.items()}
    lower_nodes(op, graph.nodes, values, refusals)
    refusals.raise_any()

    if absent := [str(endpoint.ref) for endpoint in graph.outputs.values() if endpoint.ref not in values]:
        raise ModelError(f"The graph has no tensor {listing(absent)} that can be an output.")
    results = {name: values[endpoint.ref] for name, endpoint in graph.outputs.items()}
    outputs = {name: _output_spec(graph.outputs[name], value) for name, value in results.items()}
    return Model(op.finish(results.values()), Signature(inputs, outputs))


def lower_nodes(op: Op, nodes: Iterable[Node], values: dict[Ref, Value], refusals: Refusals) -> None:
    """Add the outputs of `nodes` to `values`. Past a refused node, others are still checked as far as can be."""
    left_out: set[str] = set()
    dead: set[Ref | str] = set()  # behind a Switch whose predicate is constant
    for node in nodes:
        live = [ref for ref in node.inputs if ref not in dead and ref.node not in dead]
        if node.op == "Merge" and len(live) == 1:
            node = Node(node.name, "Identity", live)
        elif len(live) < len(node.inputs) or dead.intersection(node.after):
            dead.add(node.name)
            continue
        elif node.op == "Switch" and (predicate := constant_of(values.get(node.inputs[1]))) is not None:
            dead.add(Ref(node.name, int(not predicate)))
            node = Node(node.name, "IdentityN", node.inputs[:1] * 2)
        try:
            if node.op not in LOWERINGS:
                raise UnsupportedError("this op is not supported")
            if objection := LOWERINGS[node.op].objection(node):
                raise UnsupportedError(objection)
            if missing := [ref for ref in node.inputs if ref not in values]:
                if not any(ref.node in left_out for ref in missing):
                    raise UnsupportedError(f"its input {str(missing[0])!r} is not available")
                left_out.add(node.name)
                continue
            results = LOWERINGS[node.op](op, node, [values[ref] for ref in node.inputs])
        except ModelError as error:
            refusals.add(node, error)
            left_out.add(node.name)
        else:
            for port, value in enumerate(results):
                values.setdefault(Ref(node.name, port), value)  # a tensor that is fed stays fed


def _input_spec(name: str, endpoint: Endpoint, shape: Shape | None) -> TensorSpec:
    if endpoint.spec is None:
        raise UnsupportedError(f"The graph does not state the type of {name!r}, so it cannot be an input.")
    if shape is None:
        return endpoint.spec
    stated = endpoint.spec.shape
    if not endpoint.spec.admits(shape):
        raise InputError(f"Input {name!r} has the shape {shape_text(stated)}, so it cannot be {shape_text(shape)}.")
    return TensorSpec(endpoint.spec.dtype, shape)


def _output_spec(endpoint: Endpoint, value: Value) -> TensorSpec:
    """Every size that either the signature states or the graph shows."""
    found, stated = spec_of(value), endpoint.spec.shape if endpoint.spec else None
    if found.shape is None:
        return TensorSpec(found.dtype, stated or None)  # old signatures state an unknown shape as a scalar
    if stated is None or len(stated) != len(found.shape):
        return found
    return TensorSpec(found.dtype, tuple(b if a is None else a for a, b in zip(found.shape, stated, strict=True)))
