"""Leave one node to TensorFlow, where it is installed. The rest of the graph stays on the engine."""

import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
from onnx_ir import Value

from graphkiln.errors import InputError, ModelError, UnsupportedError, install_command
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.tensors import TfType, encode_tensor
from graphkiln.ir.effects import IN_TENSORFLOW, STATEFUL_IN_TENSORFLOW
from graphkiln.ir.inference import TypeAndShape
from graphkiln.ir.values import constant_of, spec_of
from graphkiln.ops.forbidden import why_forbidden
from graphkiln.ops.hosting import raw
from graphkiln.ops.registry import Op
from graphkiln.signature import STRING, Shape
from graphkiln.tfgraph import Node
from graphkiln.tfgraph.graph import FEEDER_OPS, PLACEHOLDER_OPS

# TensorFlow marks as stateful whatever touches the world outside the graph, and also these.
_HARMLESS = re.compile(
    r"Random(?!ShuffleQueue)\w+|\w*TruncatedNormal|Multinomial|\w+CandidateSampler|SampleDistortedBoundingBox\w*"
    r"|CudnnRNN\w*|Timestamp"
)
_FROM_LIBRARIES: set[str] = set()
"""The ops of the libraries that the user has named, and so vouches for."""
_OPAQUE = "opaque"
_LARGEST_TELLING = 1024  # elements of a constant that may decide a shape


def is_installed() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def tensorflow() -> Any:
    if not is_installed():
        raise UnsupportedError(f"it needs TensorFlow; add that with `{install_command('tensorflow')}`")
    is_ours = "tensorflow" not in sys.modules
    tf = importlib.import_module("tensorflow")
    if is_ours:  # at its first op, it would take all of the GPU's memory
        tf.config.set_visible_devices([], "GPU")
    return tf


def load_op_library(library: str | Path) -> None:
    """Let models use the ops of a shared library, or of a module such as `tensorflow_text`. This runs its code."""
    try:
        tf = tensorflow()
    except UnsupportedError as error:
        raise InputError(f"Cannot load the op library {library}: {error}.") from None
    known = _registered_ops()
    try:
        if Path(library).is_file():
            tf.load_op_library(str(Path(library).resolve()))
        elif all(part.isidentifier() for part in str(library).split(".")):
            importlib.import_module(str(library))
        else:
            raise InputError(f"Cannot load the op library {library}: there is no such file.")
    except (ImportError, tf.errors.OpError) as error:
        raise InputError(f"Cannot load the op library {library}: {error}.") from None
    _FROM_LIBRARIES.update(_registered_ops() - known)


def _registered_ops() -> set[str]:
    from tensorflow.core.framework.op_def_pb2 import OpList
    from tensorflow.python.client.pywrap_tf_session import TF_GetAllOpList, TF_GetBuffer

    return {each.name for each in OpList.FromString(TF_GetBuffer(TF_GetAllOpList())).op}


def lower(op: Op, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    definition = definition_of(node)
    kinds = input_types(definition)
    if len(kinds) != len(inputs) or any(is_opaque(x) == k.is_array for x, k in zip(inputs, kinds, strict=True)):
        raise UnsupportedError("this op is not supported, and TensorFlow cannot be given its lists or variables")
    arrays = [each if each is not None and each.size <= _LARGEST_TELLING else None for each in map(constant_of, inputs)]
    known = [None if is_opaque(value) else spec_of(value).shape for value in inputs]
    outputs = traced(definition, known, arrays).outputs
    kinds = [TfType.numbered(each.dtype.as_datatype_enum) for each in outputs]
    types: list[TypeAndShape] = [
        (kind.numpy, None if each.shape.rank is None else tuple(each.shape.as_list()))
        if kind.is_array
        else (STRING, ())
        for each, kind in zip(outputs, kinds, strict=True)
    ]
    is_pure = not op_def_of(node.op).is_stateful and all(kind.is_array for kind in kinds)
    op.origin, operands = node.name, [op.constant(definition.SerializeToString(deterministic=True), STRING), *inputs]
    results = op.host(IN_TENSORFLOW if is_pure else STATEFUL_IN_TENSORFLOW, operands, types)
    for value, kind in zip(results, kinds, strict=True):
        value.meta[_OPAQUE] = not kind.is_array
    return results


def is_opaque(value: Value) -> bool:
    """Whether it is a resource or a variant of TensorFlow's, which only passes to other nodes that run there."""
    return bool(value.meta.get(_OPAQUE))


def runs_in_tensorflow(node: onnx_ir.Node) -> bool:
    return node.op_type in (IN_TENSORFLOW, STATEFUL_IN_TENSORFLOW)


def definition_of(node: Node) -> Any:
    """The NodeDef, with every attribute stated."""
    definition = pb.NodeDef(op=node.op)
    attrs = {attr.name: attr for attr in vetted(node.op).attr}
    for name, attr in attrs.items():
        try:
            encoded = encoded_attribute(node.attrs[name], attr.type) if name in node.attrs else attr.default_value
        except (AttributeError, TypeError, ValueError):
            raise UnsupportedError(f"its attribute {name!r} cannot be handed to TensorFlow") from None
        definition.attr[name].ParseFromString(encoded.SerializeToString())
    if unknown := [name for name in node.attrs if name not in attrs and not name.startswith("_")]:
        raise UnsupportedError(f"the TensorFlow that is installed does not know its attribute {unknown[0]!r}")
    # TensorFlow shares resources by name across the process, and two models may use one name for different things.
    definition.name = hashlib.sha256(raw(node.name) + definition.SerializeToString(deterministic=True)).hexdigest()
    if "shared_name" in attrs and definition.attr["shared_name"].s:
        definition.attr["shared_name"].s = definition.name.encode()
    return definition


def vetted(op_type: str) -> Any:
    """The OpDef of an op that a model may run."""
    if reason := why_forbidden(op_type):
        raise UnsupportedError(reason)
    op_def = op_def_of(op_type)
    args = (*op_def.input_arg, *op_def.output_arg)
    is_trusted = op_type in _FROM_LIBRARIES or _HARMLESS.fullmatch(op_type)
    has_state = op_def.is_stateful or any(TfType.numbered(arg.type) == TfType("resource") for arg in args)
    if any(arg.is_ref for arg in args) or (has_state and not is_trusted):
        raise UnsupportedError("this op is not supported, and since it keeps state, TensorFlow may not run it")
    if op_type in (*PLACEHOLDER_OPS, *FEEDER_OPS) or any(attr.type == "func" for attr in op_def.attr):
        raise UnsupportedError("this op is not supported, and TensorFlow cannot run it apart from its graph")
    return op_def


def input_types(definition: Any) -> list[TfType]:
    return argument_types(op_def_of(definition.op).input_arg, definition)


def argument_types(args: Sequence[Any], definition: Any) -> list[TfType]:
    def numbers(arg: Any) -> Iterator[int]:
        if arg.type_list_attr:
            yield from definition.attr[arg.type_list_attr].list.type
        else:
            count = min(definition.attr[arg.number_attr].i, 2**16) if arg.number_attr else 1
            yield from [arg.type or definition.attr[arg.type_attr].type] * count

    return [TfType.numbered(number) for arg in args for number in numbers(arg)]


def traced(definition: Any, shapes: Sequence[Shape | None], constants: Sequence[np.ndarray | None]) -> Any:
    """The node as a function of all its inputs. From what is known of them, TensorFlow finds its outputs' shapes."""
    tf = tensorflow()
    dtypes = [tf.as_dtype(_number_of(kind)) for kind in input_types(definition)]
    node = tf.compat.v1.NodeDef.FromString(definition.SerializeToString())
    del node.input[:]

    def function(*tensors: Any) -> list[Any]:
        inputs = [x if c is None else tf.constant(c, x.dtype) for x, c in zip(tensors, constants, strict=True)]
        with tf.device("/CPU:0"):
            graph = tf.compat.v1.get_default_graph()
            return graph.create_op(node.op, inputs, name=node.name, attrs=dict(node.attr), input_types=dtypes).outputs

    try:
        return tf.compat.v1.wrap_function(function, list(map(tf.TensorSpec, shapes, dtypes)))
    except (TypeError, ValueError, tf.errors.OpError) as error:
        raise ModelError(f"TensorFlow refuses it ({reason_in(error)})") from None


def reason_in(error: Exception) -> str:
    """Without the names that TensorFlow knows the node by, which are not the model's."""
    text = str(getattr(error, "message", error))
    lines = [
        line
        for line in text.splitlines()
        if line.strip() and not re.match(r"\s|<stack|Graph execution|Detected at", line)
    ]
    return re.split(r" for '\{\{| \[Op:", lines[0] if lines else text)[0].strip().rstrip(".")


def op_def_of(op_type: str) -> Any:
    tf = tensorflow()
    try:
        return tf.Graph().op_def_for_type(op_type)
    except (RuntimeError, tf.errors.NotFoundError):
        raise UnsupportedError("neither graphkiln nor TensorFlow has this op; name its --op-library") from None


def _number_of(kind: TfType) -> int:
    value = pb.pool.FindEnumTypeByName("tensorflow.DataType").values_by_name.get(f"DT_{kind.name.upper()}")
    if value is None:
        raise UnsupportedError(f"tensors of type {kind.name} are not supported")
    return value.number


def encoded_attribute(value: Any, kind: str) -> Any:
    """A function cannot be encoded, since its nodes have not been vetted."""
    is_list, kind = kind.startswith("list("), kind.removeprefix("list(").removesuffix(")")
    field, encode = {
        "bool": ("b", bool),
        "float": ("f", float),
        "func": ("func", pb.NameAttrList),
        "int": ("i", int),
        "shape": ("shape", _shape_proto),
        "string": ("s", raw),
        "tensor": ("tensor", encode_tensor),
        "type": ("type", _number_of),
    }[kind]
    return pb.AttrValue(list={field: list(map(encode, value))}) if is_list else pb.AttrValue(**{field: encode(value)})


def _shape_proto(shape: Shape | None) -> Any:
    dims = [{"size": -1 if size is None else size} for size in shape or ()]
    return pb.TensorShapeProto(dim=dims, unknown_rank=shape is None)
