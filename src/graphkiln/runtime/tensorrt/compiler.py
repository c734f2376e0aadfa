"""Build a TensorRT plan. The network is strongly typed, so the graph's casts and Q/DQ pairs decide its precision."""

import functools
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from onnx_ir import Graph

from graphkiln.errors import DeviceError, UnsupportedError
from graphkiln.ir import Model
from graphkiln.ir.standard import origin_in_file, write_onnx
from graphkiln.ir.values import origin
from graphkiln.runtime.tensorrt import library
from graphkiln.runtime.tensorrt.dialect import in_dialect
from graphkiln.signature import ShapeRange

_MOST_REFUSALS = 5


@dataclass(frozen=True)
class Profile:
    """The inputs that a plan takes. It is tuned for the largest."""

    shapes: Mapping[str, ShapeRange]
    values: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Of the inputs that decide a shape."""

    def admits(self, given: Mapping[str, np.ndarray]) -> bool:
        return all(
            low <= size <= high
            for name, bounds in self.shapes.items()
            for low, size, high in zip(bounds.smallest, given[name].shape, bounds.largest, strict=True)
        ) and all(given[name].reshape(-1).tolist() == list(values) for name, values in self.values.items())

    def to_json(self) -> bytes:
        shapes = {name: [each.smallest, each.largest] for name, each in self.shapes.items()}
        return json.dumps([shapes, self.values]).encode()

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        shapes, values = json.loads(text)
        return cls({name: ShapeRange(tuple(low), tuple(high)) for name, (low, high) in shapes.items()}, values)


def _start() -> tuple[Any, Any, Any]:
    """A builder, an empty network, and the parser that fills it."""
    trt = library.module()
    with library.errors() as errors:
        try:
            builder = trt.Builder(library.logger())
        except TypeError:  # how the bindings report a constructor that fails
            raise DeviceError(f"{library.title()} cannot start: {library.reason(errors)}.") from None
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    return builder, network, trt.OnnxParser(network, library.logger())


@functools.cache
def has_operator(op_type: str) -> bool:
    _builder, _network, parser = _start()
    return parser.supports_operator(op_type)


@contextmanager
def parsed(model: Model, capability: str | None = None) -> Iterator[tuple[Any, Any]]:
    """A builder, and the model as its network."""
    builder, network, parser = _start()  # the parser owns the weights until the plan is built
    graph = in_dialect(model.graph, capability)
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(replace(model, graph=graph), path := Path(folder, "model.onnx"))
        if not parser.parse_from_file(str(path)):
            refusals = dict.fromkeys(_refusal(parser.get_error(index), graph) for index in range(parser.num_errors))
            raise UnsupportedError(f"{library.title()} refuses {'; '.join(list(refusals)[:_MOST_REFUSALS])}.")
        yield builder, network


def configured(builder: Any, network: Any, profile: Profile, *, tf32: bool, capability: str | None) -> Any:
    trt, config, bounds = library.module(), builder.create_builder_config(), builder.create_optimization_profile()
    (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if capability:
        config.num_compute_capabilities = 1
        config.set_compute_capability(library.capability_named(capability), 0)
    for tensor in map(network.get_input, range(network.num_inputs)):
        shapes = profile.shapes[tensor.name]
        if not tensor.is_shape_tensor:
            bounds.set_shape(tensor.name, shapes.smallest, shapes.largest, shapes.largest)
        elif tensor.name in profile.values:
            bounds.set_shape_input(tensor.name, *[list(profile.values[tensor.name])] * 3)
        else:
            raise UnsupportedError(f"The values of input {tensor.name!r} decide a shape, so a plan cannot take it.")
    config.add_optimization_profile(bounds)
    return config


def compile_plan(model: Model, profile: Profile, *, tf32: bool, capability: str | None = None) -> bytes:
    with parsed(model, capability) as (builder, network), library.errors() as errors:
        config = configured(builder, network, profile, tf32=tf32, capability=capability)
        plan = builder.build_serialized_network(network, config)
        if plan is not None:
            return bytes(plan)
    text = " ".join(errors)
    named = [name for name in map(origin, model.graph.all_nodes()) if name and f"{name}#" in text]
    blamed = f"node {max(named, key=len)!r}" if named else "this model"
    raise UnsupportedError(f"{library.title()} cannot build {blamed}: {library.reason(errors)}.")


def _refusal(error: Any, graph: Graph) -> str:
    """Some errors have only the node's place in the file."""
    name = origin_in_file(error.node_name()) or (origin(graph[error.node()]) if 0 <= error.node() < len(graph) else "")
    return f"{f'node {name!r}' if name else 'the model'}: {library.reason([error.desc()])}"
