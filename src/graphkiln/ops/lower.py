"""Lower a whole inference graph, or list every node that stands in the way."""

from collections import ChainMap
from collections.abc import Mapping

from onnx_ir import Value

from graphkiln.errors import InputError, ModelError, UnsupportedError, listing
from graphkiln.ir import Model
from graphkiln.ir.elements import elements_of
from graphkiln.ir.values import spec_of
from graphkiln.ops.registry import Op
from graphkiln.ops.walk import Walk
from graphkiln.signature import Shape, Signature, TensorSpec, shape_text
from graphkiln.tfgraph import Endpoint, InferenceGraph
from graphkiln.tfgraph.regions import nested


def lower(graph: InferenceGraph, shapes: Mapping[str, Shape] | None = None) -> Model:
    """`shapes` narrows those that the model states for its inputs."""
    shapes = shapes or {}
    if unknown := [name for name in shapes if name not in graph.inputs]:
        raise InputError(f"A shape is given for {listing(unknown)}, but the model takes {listing(graph.inputs)}.")
    inputs = {name: _input_spec(name, endpoint, shapes.get(name)) for name, endpoint in graph.inputs.items()}
    op, walk = Op(), Walk()
    fed = {graph.inputs[name].ref: op.input(spec.dtype, spec.shape) for name, spec in inputs.items()}
    fetches = [endpoint.ref for endpoint in graph.outputs.values()]
    values = walk.region(op, nested(graph.nodes, fed, fetches), ChainMap(fed))
    walk.refusals.raise_any(graph.nodes, (ref.node for ref in fetches))

    if absent := [str(ref) for ref in fetches if ref not in values or elements_of(values[ref])]:
        raise ModelError(f"The graph has no tensor {listing(absent)} that can be an output.")
    results = {name: values[endpoint.ref] for name, endpoint in graph.outputs.items()}
    outputs = {name: _output_spec(graph.outputs[name], value) for name, value in results.items()}
    return Model(op.finish(results.values()), Signature(inputs, outputs))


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
