"""Lower a whole inference graph, or list every node that stands in the way."""

import logging
from collections import ChainMap
from collections.abc import Mapping

from onnx_ir import Value

from graphkiln.errors import InputError, ModelError, UnsupportedError, counted, listing
from graphkiln.ir import Model
from graphkiln.ir.elements import elements_of
from graphkiln.ir.values import origin, spec_of
from graphkiln.ops import fallback, handles
from graphkiln.ops.registry import Op
from graphkiln.ops.state import Call, Varying, first_values
from graphkiln.ops.walk import Walk
from graphkiln.signature import Shape, Signature, TensorSpec, shape_text
from graphkiln.tfgraph import Endpoint, InferenceGraph
from graphkiln.tfgraph.regions import nested
from graphkiln.tfgraph.tracing import VARIABLE_OPS

log = logging.getLogger(__name__)


def lower(graph: InferenceGraph, shapes: Mapping[str, Shape] | None = None) -> Model:
    """`shapes` narrows those that the model states for its inputs."""
    shapes = shapes or {}
    if unknown := [name for name in shapes if name not in graph.inputs]:
        raise InputError(f"A shape is given for {listing(unknown)}, but the model takes {listing(graph.inputs)}.")
    inputs = {name: _input_spec(name, endpoint, shapes.get(name)) for name, endpoint in graph.inputs.items()}
    try:
        return _lower(graph, inputs, may_fall_back=False)
    except UnsupportedError:  # TensorFlow takes seconds to import, so only a model that needs it does
        if not fallback.is_installed():
            raise
    model = _lower(graph, inputs, may_fall_back=True)
    if names := [origin(node) for node in model.graph.all_nodes() if fallback.runs_in_tensorflow(node)]:
        log.warning("TensorFlow runs %s, so the engine needs it: %s.", counted(names, "node"), listing(names))
    return model


def _lower(graph: InferenceGraph, inputs: dict[str, TensorSpec], *, may_fall_back: bool) -> Model:
    """Assume that no variable changes, and lower the graph again for as long as that proves wrong."""
    first = first_values(graph.resources, Walk(may_fall_back=may_fall_back))
    fetches = [endpoint.ref for endpoint in graph.outputs.values()]
    region = nested(graph.nodes, {endpoint.ref for endpoint in graph.inputs.values()}, fetches)
    varying: Varying = {}
    while True:
        op, walk = Op.starting(graph.resources, first), Walk(may_fall_back=may_fall_back)
        fed = {graph.inputs[name].ref: op.input(spec.dtype, spec.shape) for name, spec in inputs.items()}
        call = Call(op, varying)
        values = walk.region(op, region, ChainMap(fed))
        walk.refusals.raise_any(graph.nodes, (ref.node for ref in fetches))
        if varying == (varying := call.varying()):
            break

    if absent := [str(ref) for ref in fetches if not _is_tensor(values.get(ref))]:
        raise ModelError(f"The graph has no tensor {listing(absent)} that can be an output.")
    results = {name: _fetched(op, name, values[endpoint.ref]) for name, endpoint in graph.outputs.items()}
    call.keep(results.values())
    outputs = {name: _output_spec(graph.outputs[name], value) for name, value in results.items()}
    return Model(op.finish(results.values()), Signature(inputs, outputs))


def _is_tensor(value: Value | None) -> bool:
    if value is None or elements_of(value) or fallback.is_opaque(value):
        return False
    return not handles.is_handle(value) or handles.maker_of(value).op in VARIABLE_OPS


def _fetched(op: Op, name: str, value: Value) -> Value:
    """A variable gives what it holds at the end of the call."""
    try:
        return handles.load(op, value) if handles.is_handle(value) else value
    except ModelError as error:
        raise ModelError(f"The model has no output {name!r}: {error}.") from None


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
