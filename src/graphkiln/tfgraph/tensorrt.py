"""Recover the graph from a model that TF-TRT converted.

Each `TRTEngineOp` keeps the nodes that it replaced as a fallback, its native segment. The TensorRT plans beside
them are of no use: each is tied to one release of TensorRT and one kind of GPU.
"""

import re
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError

from graphkiln.errors import UnsupportedError
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.tfgraph.attributes import FunctionRef
from graphkiln.tfgraph.graph import Node, Ref

ENGINE_OP = "TRTEngineOp"
CACHE_OPS = ("CreateTRTResourceHandle", "InitializeTRTResource", "SerializeTRTResource")
"""These load and save the plans."""

_BOUNDARY = re.compile(r"(?:TensorRT)?(Input|Output)PH_(\d{1,6})")


def native_segment(engine: Node, functions: Mapping[str, Any]) -> Any:
    """The FunctionDef that does what `engine` does."""
    function = engine.attrs.get("segment_func")
    for name in (function.name if isinstance(function, FunctionRef) else "", engine.attrs.get("segment_funcdef_name")):
        if isinstance(name, str) and name in functions:
            return functions[name]
    content = engine.attrs.get("serialized_segment")
    if not engine.attrs.get("static_engine", True) and isinstance(content, str):
        try:
            segment = _as_function(pb.GraphDef.FromString(content.encode(errors="surrogateescape")))
        except DecodeError:
            segment = pb.FunctionDef()
        if segment.ret:
            segment.signature.name = f"{engine.name}_native_segment"
            return segment
    raise UnsupportedError(
        f"TF-TRT saved the engine {engine.name!r} without its native segment (remove_native_segments, or "
        "use_function_backup=False), so the graph that it replaced is lost. Give the model from before the conversion."
    )


def _as_function(graph_def: Any) -> Any:
    function, boundary = pb.FunctionDef(), []
    for node in graph_def.node:
        match = _BOUNDARY.fullmatch(node.name)
        if match:
            boundary.append((match[1], int(match[2]), node.name))
        if not match or match[1] == "Output":
            function.node_def.append(node)
            function.node_def[-1].input[:] = [text if text[:1] == "^" else _in_function(text) for text in node.input]
    for side, _, name in sorted(boundary):
        if side == "Input":
            function.signature.input_arg.add(name=name)
        else:
            function.signature.output_arg.add(name=name)
            function.ret[name] = name
    return function


def _in_function(text: str) -> str:
    """With no output's name, the number counts from the node's first output."""
    ref = Ref.parse(text)
    return f"{ref.node}::{ref.port}"
