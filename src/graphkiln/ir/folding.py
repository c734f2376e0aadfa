"""Compute a node whose inputs are all constants."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx_ir import Node

from graphkiln.ir import groups, sessions
from graphkiln.ir.evaluation import IN_NUMPY
from graphkiln.ir.strings import Numbering
from graphkiln.ir.values import IR_VERSION, OPSET, attributes, constant_of, dtype_of, operands, static_shape
from graphkiln.ir.widening import stand_ins
from graphkiln.signature import STRING

_ALWAYS_WORTH_FOLDING = 4096  # bytes


def fold(node: Node, form: bytes, *, may_grow: bool) -> Sequence[np.ndarray] | None:
    """The node's outputs, or None where it must be left for run time.

    Unless the graph `may_grow`, a result that is larger than its operands is left too, so that an engine is
    no larger than its model.
    """
    arrays = [array for value in operands(node) if (array := constant_of(value)) is not None]
    if len(arrays) < len(operands(node)) or node.op_type in groups.RANDOM:
        return None
    if node.op_type == "DequantizeLinear":  # it tells a back end that these weights are in 8 bits
        return None
    shapes = [static_shape(output) for output in node.outputs]
    # Views cost no memory, which matters for weights.
    if node.op_type == "Transpose":
        return [arrays[0].transpose(attributes(node).get("perm"))]
    if node.op_type in groups.RESHAPES and shapes[0] is not None and math.prod(shapes[0]) == arrays[0].size:
        return [arrays[0].reshape(shapes[0])]

    if node.op_type == "TopK" and not arrays[0].size:  # it would kill the process
        return None

    size = sum(math.prod(shape or ()) * dtype_of(out).itemsize for out, shape in zip(node.outputs, shapes, strict=True))
    grows = size > max(_ALWAYS_WORTH_FOLDING, sum(array.nbytes for array in arrays))
    if grows and not may_grow:
        return None
    if any(array.dtype == STRING for array in arrays):
        return _computed_on_strings(node, form, arrays)
    try:
        with np.errstate(all="ignore"):
            results = _computed(node, form, arrays)
            return results and [
                np.asarray(array).astype(dtype_of(out), copy=False)
                for out, array in zip(node.outputs, results, strict=True)
            ]
    except (ValueError, *sessions.FAILURES):
        return None  # it may lie on a path that is never taken; if not, it fails at run time with its name


def _computed(node: Node, form: bytes, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray] | None:
    if node.op_type in IN_NUMPY:
        present = list(itertools.dropwhile(lambda value: value is None, reversed(node.inputs)))[::-1]
        return [IN_NUMPY[node.op_type](*map(constant_of, present), **attributes(node))]
    given = tuple(None if value is None else value.dtype for value in node.inputs)
    casts = stand_ins(node.op_type, given, len(node.outputs), sessions.kernel_types)
    types = tuple(wider or dtype for dtype, wider in zip(given, casts[0] if casts else given, strict=True) if dtype)
    call = _caller(form, types)
    return call and call([np.asarray(a, t.numpy()) for a, t in zip(arrays, types, strict=True)])


def _computed_on_strings(node: Node, form: bytes, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray] | None:
    numbering = Numbering()
    numbers = [numbering.numbers(array) if array.dtype == STRING else array for array in arrays]
    call = _caller(form, tuple(onnx.helper.np_dtype_to_tensor_dtype(array.dtype) for array in numbers))
    if call is None:
        return None
    try:
        results = zip(node.outputs, call(numbers), strict=True)
    except sessions.FAILURES:
        return None
    return [numbering.strings(array) if dtype_of(out) == STRING else array for out, array in results]


@functools.lru_cache(maxsize=256)
def _caller(form: bytes, types: tuple[int, ...]) -> sessions.Call | None:
    node = onnx.NodeProto.FromString(form)
    names = filter(None, node.input)
    inputs = [onnx.helper.make_tensor_value_info(name, type_, None) for name, type_ in zip(names, types, strict=True)]
    graph = onnx.helper.make_graph([node], "fold", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    model = onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
    options = sessions.quiet_options()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    try:
        return sessions.caller(sessions.open_session(model, options))
    except sessions.FAILURES:
        return None
