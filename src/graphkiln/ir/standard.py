"""A model as an ordinary ONNX file, for other programs to read."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from graphkiln.ir.bodies import bodies_in, standardize
from graphkiln.ir.model import Model
from graphkiln.ir.serialize import to_proto
from graphkiln.ir.values import OPSET, ORIGIN
from graphkiln.signature import Signature

LARGEST_WHOLE = 2**31 - 2**20
"""In bytes. Protobuf reads no message past 2 GB, so a larger model has its weights in a second file."""

_ALIGNMENT = 2**16  # lets any system map a weight into memory


def write_onnx(model: Model, path: Path) -> None:
    """The model has no host ops, and no output with an input's name. Equal models give equal files."""
    proto, weights = to_proto(model.graph)
    standardize(proto.graph)
    del proto.opset_import[:]
    proto.opset_import.add(domain="", version=OPSET)
    stored = [(tensor, weights[tensor.name]) for tensor in proto.graph.initializer if tensor.name in weights]
    _rename(proto.graph, model.signature)
    _state_ends(proto.graph, model.signature)
    if proto.ByteSize() + sum(array.nbytes for _, array in stored) <= LARGEST_WHOLE:
        for tensor, array in stored:
            tensor.raw_data, tensor.data_location = array.tobytes(), onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
    else:
        _write_beside(stored, path.with_name(f"{path.name}.data"))
    path.write_bytes(proto.SerializeToString(deterministic=True))


def origin_in_file(node_name: str) -> str:
    """The TensorFlow node behind a node of the file."""
    return node_name.rpartition("#")[0]


def _write_beside(stored: list[tuple[onnx.TensorProto, np.ndarray]], path: Path) -> None:
    with path.open("wb") as stream:
        for tensor, array in stored:
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            del tensor.external_data[:]
            for key, value in {"location": path.name, "offset": stream.tell(), "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            stream.write(array.tobytes())


def _rename(graph: onnx.GraphProto, signature: Signature) -> None:
    """The ends get the signature's names, and each node that of its origin. Symbols are kept for the ends alone."""
    keys = [*signature.inputs, *signature.outputs]
    unused = (name for number in itertools.count() if (name := f"t{number}") not in keys)
    ends = dict(zip((value.name for value in (*graph.input, *graph.output)), keys, strict=True))
    names: Mapping[str, str] = defaultdict(unused.__next__, {"": "", **ends})
    numbers = itertools.count()
    for each in (graph, *bodies_in(graph)):
        del each.value_info[:]
        for node in each.node:
            source = next((entry.value for entry in node.metadata_props if entry.key == ORIGIN), "")
            node.name = f"{source}#{next(numbers)}"
            node.input[:], node.output[:] = ([names[name] for name in side] for side in (node.input, node.output))
            del node.metadata_props[:]
        for tensor in each.initializer:
            tensor.name = names[tensor.name]
        for value in (*each.input, *each.output):
            value.name = names[value.name]
            for dim in value.type.tensor_type.shape.dim if each is not graph else ():
                dim.ClearField("dim_param")


def _state_ends(graph: onnx.GraphProto, signature: Signature) -> None:
    """Free sizes that are known to be equal share a name."""
    symbols: dict[str, str] = {}
    specs = (*signature.inputs.values(), *signature.outputs.values())
    for value, spec in zip((*graph.input, *graph.output), specs, strict=True):
        found = [dim.dim_param for dim in value.type.tensor_type.shape.dim]
        sizes: list[int | str] = []
        for axis, (size, symbol) in enumerate(
            zip(spec.shape or (), found + [""] * len(spec.shape or ()), strict=False)
        ):
            own = f"{value.name}_{axis}"
            sizes.append(symbols.setdefault(symbol or own, own) if size is None else size)
        element = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, None if spec.shape is None else sizes))
