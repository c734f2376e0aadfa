"""Write ONNX graphs as calls: `op.Relu(op.Add(x, 1))`.

Every node is typed as it is added, and one whose result is already known becomes a constant. So whoever
writes the next node can ask for shapes and values, and no later pass has to find them. A node that repeats an
earlier one is not added again.
"""

import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import onnx_ir
from onnx_ir import Graph, Node, Value

from graphkiln.ir import groups, sizes
from graphkiln.ir.bodies import CONTROL
from graphkiln.ir.effects import has_effect
from graphkiln.ir.folding import fold
from graphkiln.ir.inference import TypeAndShape, generic_form, infer, schema_of
from graphkiln.ir.values import (
    HOST,
    OPSET,
    ORIGIN,
    Dim,
    constant_of,
    dtype_of,
    fresh_name,
    new_constant,
    new_value,
    operands,
    set_shape,
    shape_of,
)
from graphkiln.ir.widening import Accepted, allowed_by_onnx, stand_ins
from graphkiln.signature import STRING

_LARGEST_COMPARED = 16  # elements

Operand = Any
"""A value, None for an input that is left out, or an array, number or list that becomes a constant."""


class Builder:
    def __init__(self, graph: Graph | None = None, *, may_grow: bool = False) -> None:
        """Start a graph, or edit the one given."""
        self.graph = (
            Graph([], [], nodes=[], name="graph", opset_imports={"": OPSET, HOST: 1, CONTROL: 1})
            if graph is None
            else graph
        )
        self.may_grow = may_grow
        """Whether to fold constants even where the result is larger than its operands."""
        self.origin = ""
        """The TensorFlow node that new nodes come from."""
        self.before: Node | None = None
        """New nodes go before this one, or else at the end."""
        self.written: list[Node] = []
        """The nodes that were put `before` another."""
        self.outer: Builder | None = None
        """For the body of a branch or loop, what writes the graph around it."""
        self.captured: dict[Value, Value] = {}
        """The input of a body that stands for each value from around it."""
        # In a graph that is being edited, an earlier twin may have changed or gone.
        self._twins: dict[Hashable, Sequence[Value]] | None = {} if graph is None else None

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attrs: self.emit(op_type, inputs, attrs)[0]

    def input(self, dtype: np.dtype, shape: Iterable[Dim | None] | None) -> Value:
        self.graph.inputs.append(value := new_value(dtype, shape))
        return value

    def nested(self) -> Self:
        """A builder for a body. It may use any value of this one's, which then becomes an input of the body."""
        inner = copy.copy(self)
        Builder.__init__(inner, may_grow=self.may_grow)
        inner.outer, inner.origin = self, self.origin
        return inner

    def capture(self, value: Value) -> Value:
        """`value` as this graph knows it."""
        if self.outer is None or value.graph is self.graph or value.const_value is not None:
            return value
        value = self.outer.capture(value)
        if value not in self.captured:
            sizes.sizes_of(value)  # so that both get the same symbols
            self.captured[value] = self.input(dtype_of(value), shape_of(value))
            self.captured[value].meta.update(value.meta)
        return self.captured[value]

    def source_of(self, value: Value) -> Value | None:
        """The value from around this body that `value` is or stands for."""
        if value.graph is not self.graph:
            return value
        return next((outer for outer, parameter in self.captured.items() if parameter is value), None)

    def constant(self, value: Any, dtype: Any = None) -> Value:
        return new_constant(np.asarray(value, dtype))

    def cast(self, value: Value, dtype: Any) -> Value:
        return self.Cast(value, to=int(onnx_ir.DataType.from_numpy(np.dtype(dtype))))

    def reshape(self, value: Value, shape: Operand) -> Value:
        """As in NumPy and TensorFlow. In ONNX's default form, a size of 0 would copy the input's size."""
        return self.Reshape(value, shape, allowzero=1)

    def finish(self, outputs: Iterable[Value]) -> Graph:
        """End the graph. Each output gets a node of its own, so that passes can replace any other value."""
        for value in outputs:
            types = [(dtype_of(value), shape_of(value))]
            self.graph.outputs.append(self.emit("Identity", [value], types=types)[0])
        remove_unused(self.graph)
        return self.graph

    def emit(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attrs: Mapping[str, Any] | None = None,
        *,
        outputs: int = 1,
        types: Sequence[TypeAndShape] | None = None,
        domain: str = "",
    ) -> Sequence[Value]:
        """Add a node. One whose output `types` are given is added just as it is."""
        values = as_values(op_type, inputs) if not domain else list(inputs)
        if self.outer is not None:
            values = [value and self.capture(value) for value in values]
        if not domain and not types and (wide := self.widened(op_type, values, attrs, outputs, allowed_by_onnx)):
            return wide
        results = [new_value(*each) for each in types or ()] or [new_value(None, None) for _ in range(outputs)]
        attributes = [_attribute(op_type, *item, domain) for item in (attrs or {}).items() if item[1] is not None]
        node = Node(domain, op_type, values, attributes, outputs=results, name=fresh_name("node"))
        node.metadata_props[ORIGIN] = self.origin
        known: Sequence[Value] | None = ()
        try:
            known = None if types else self._reuse_or_simplify(node)
        finally:
            if known is not None:
                _detach(node)
        if known is not None:
            return known
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)
            self.written.append(node)
        return results

    def widened(
        self, op_type: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any] | None, outputs: int, by: Accepted
    ) -> Sequence[Value] | None:
        """The op between casts, if the types of its inputs are not accepted `by` someone, and wider ones are."""
        if not (casts := stand_ins(op_type, tuple(value and value.dtype for value in inputs), outputs, by)):
            return None

        def cast(value: Any, dtype: onnx_ir.DataType | None) -> Value:
            return value if value is None or dtype is None else self.Cast(value, to=int(dtype))

        results = self.emit(op_type, list(map(cast, inputs, casts[0])), attrs, outputs=outputs)
        return list(map(cast, results, casts[1]))

    def _reuse_or_simplify(self, node: Node) -> Sequence[Value] | None:
        """What the node's outputs equal, if it is not needed."""
        form = generic_form(node)
        if self._twins is None or node.op_type in groups.RANDOM:
            return self._simplify(node, form)
        key = (form, *map(_identity, node.inputs))
        if key in self._twins:
            return self._twins[key]
        known = self._simplify(node, form)
        self._twins[key] = known or node.outputs
        return known

    def _simplify(self, node: Node, form: bytes) -> Sequence[Value] | None:
        for output, (dtype, shape) in zip(node.outputs, infer(node, form), strict=True):
            output.dtype = onnx_ir.DataType.from_numpy(dtype)
            from_sizes = sizes.shape_from_sizes(node)
            set_shape(output, shape if from_sizes is None or _is_static(shape) else from_sizes)
        if _changes_nothing(node):
            return operands(node)[:1]
        if (arrays := fold(node, form, may_grow=self.may_grow)) is not None:
            return [new_constant(array) for array in arrays]
        if (array := sizes.follow(node)) is not None:
            return [new_constant(array)]
        return None


def _is_static(shape: Sequence[Dim | None] | None) -> bool:
    return shape is not None and all(isinstance(dim, int) for dim in shape)


def _identity(value: Value | None) -> Hashable:
    """Small constants are the same operand if they are equal."""
    array = constant_of(value)
    if array is None or array.size > _LARGEST_COMPARED or array.dtype == STRING:
        return value
    return array.dtype, array.shape, array.tobytes()


def _changes_nothing(node: Node) -> bool:
    if node.op_type == "Transpose":
        permutation = list(node.attributes["perm"].value)
        return permutation == sorted(permutation)
    if node.op_type not in ("Cast", "Concat", "Expand", "Identity", *groups.RESHAPES):
        return False
    source, result = operands(node)[0], node.outputs[0]
    if node.op_type in ("Cast", "Identity"):
        return source.dtype == result.dtype
    if node.op_type == "Concat":
        return len(node.inputs) == 1
    return shape_of(source) is not None and shape_of(source) == shape_of(result)


@functools.cache
def _formal_types(op_type: str) -> list[str]:
    return [formal.type_str for formal in schema_of(op_type).inputs]


def as_values(op_type: str, inputs: Sequence[Operand]) -> list[Value | None]:
    """Python's numbers and lists take the type of the operands that ONNX requires them to match."""
    formals = _formal_types(op_type)
    kinds = [formals[min(index, len(formals) - 1)] for index in range(len(inputs))]
    dtypes: dict[str, np.dtype] = {"tensor(int64)": np.dtype(np.int64), "tensor(float)": np.dtype(np.float32)}
    for kind, operand in zip(kinds, inputs, strict=True):
        if isinstance(operand, Value):
            dtypes[kind] = dtype_of(operand)
    return [
        operand
        if operand is None or isinstance(operand, Value)
        else new_constant(np.asarray(operand, None if hasattr(operand, "dtype") else dtypes.get(kind)))
        for kind, operand in zip(kinds, inputs, strict=True)
    ]


@functools.cache
def _attribute_types(op_type: str) -> dict[str, onnx_ir.AttributeType]:
    formals: Mapping[str, Any] = schema_of(op_type).attributes
    return {name: onnx_ir.AttributeType(int(formal.type)) for name, formal in formals.items()}


def _attribute(op_type: str, name: str, value: Any, domain: str) -> onnx_ir.Attr:
    value = onnx_ir.tensor(value) if isinstance(value, np.ndarray) else value
    return onnx_ir.convenience.convert_attribute(name, value, None if domain else _attribute_types(op_type)[name])


def _detach(node: Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)


def is_unused(node: Node) -> bool:
    return not any(output.uses() or output.is_graph_output() for output in node.outputs) and not has_effect(node)


def remove_unused(graph: Graph) -> None:
    for node in reversed(graph):
        if is_unused(node):
            graph.remove(node, safe=True)
