"""The table of lowerings.

A lowering is a function. Its positional parameters are the op's inputs, and its keywords are the op's attributes,
with TensorFlow's defaults. That signature is all that it handles: a node with any other attribute, or with a
value outside a `Literal`, is refused.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, get_args, get_origin

from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir import Builder
from graphkiln.ir.host import fold_host_op
from graphkiln.ir.inference import TypeAndShape
from graphkiln.ir.values import HOST, set_shape
from graphkiln.tfgraph.graph import Node, Resources

if TYPE_CHECKING:
    from graphkiln.ops.handles import Slot

IMPLIED_BY_INPUTS = frozenset(
    "T1 T2 TArgs T_threshold Tfilter Tinput num_args num_params num_params_biases num_params_weights "
    "R S TI Tindex Tk Tlabels Tnumsegments Tseed Tsegmentids Tshift index_type shape_type "
    "Index N SrcT T Ta Taxis Tb Tblock_shape Tcrops Tidx Tin Tindices Tlen Tmultiples Tpaddings Tparams Tperm Tshape "
    "Tdim U dtype".split()
)
"""Attributes that only repeat the number or the types of a node's inputs."""

HINTS = frozenset({"_output_shapes", "grad_a", "grad_b", "grad_x", "grad_y", "use_cudnn_on_gpu"})
"""Attributes that cannot change an answer."""


class Op(Builder):
    """What a lowering writes with."""

    node: Node
    """The TensorFlow node in hand."""
    resources: Resources
    state: dict["Slot", Value]
    """What each variable and table holds at this point."""

    def nested(self) -> Self:
        inner = super().nested()
        inner.state = dict(self.state)
        return inner

    @classmethod
    def starting(cls, resources: Resources, state: Mapping["Slot", Value], *, may_grow: bool = False) -> Self:
        op = cls(may_grow=may_grow)
        op.resources, op.state = resources, dict(state)
        return op

    def host(
        self, op_type: str, inputs: Sequence[Value], types: Sequence[TypeAndShape], **attrs: Any
    ) -> Sequence[Value]:
        """An op of `graphkiln.runtime.host`, with outputs of these `types`."""
        folded = fold_host_op(op_type, inputs, types, attrs, insist=self.may_grow)
        return folded or self.emit(op_type, inputs, attrs, types=types, domain=HOST)


class Lowering:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def attributes(self) -> dict[str, inspect.Parameter]:
        return {name: each for name, each in self.signature.parameters.items() if each.kind == each.KEYWORD_ONLY}

    def objection(self, node: Node) -> str | None:
        """Why this lowering cannot take `node`, as far as its attributes and the number of its inputs tell."""
        for name, value in node.attrs.items():
            if name in self.attributes:
                kind = self.attributes[name].annotation
                if get_origin(kind) is Literal and value not in get_args(kind):
                    return f"{name}={value!r} is not supported"
            elif name not in IMPLIED_BY_INPUTS and name not in HINTS:
                return f"the attribute {name!r} is not supported"
        try:
            self.signature.bind(None, *node.inputs, **self._keywords(node))
        except TypeError as error:
            return f"its inputs or attributes are not the op's ({error})"
        return None

    def __call__(self, op: Op, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        op.node, op.origin = node, node.name
        function = FOR_COMPLEX[node.op] if node.op in FOR_COMPLEX and _is_complex(node, inputs) else self.function
        try:
            results = function(op, *inputs, **self._keywords(node))
        except (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError) as error:
            # Lowerings trust what TensorFlow checked as it built the graph, and a damaged file breaks that trust.
            raise ModelError(f"its inputs or attributes do not fit the op ({error!r:.200})") from error
        results = results if isinstance(results, list | tuple) else [] if results is None else [results]
        _take_stated_ranks(node, results)
        return results

    def _keywords(self, node: Node) -> dict[str, Any]:
        return {name: value for name, value in node.attrs.items() if name in self.attributes}


def _take_stated_ranks(node: Node, results: Sequence[Value]) -> None:
    """An author's `set_shape` leaves no other trace. Its sizes may be stale, so only a rank that we lack is taken."""
    stated = node.attrs.get("_output_shapes")
    for value, shape in zip(results, stated if isinstance(stated, tuple) else (), strict=False):
        if value.shape is None and isinstance(shape, tuple) and shape:
            set_shape(value, [None] * len(shape))


def _is_complex(node: Node, inputs: Sequence[Value]) -> bool:
    names = [value.dtype.name.lower() for value in inputs if value.dtype is not None]
    return any("complex" in name for name in (*names, str(node.attrs.get("DstT"))))


LOWERINGS: dict[str, Lowering] = {}
FOR_COMPLEX: dict[str, Callable[..., Any]] = {}
"""What takes the place of an op's lowering where its operands are complex."""

Function = TypeVar("Function", bound=Callable[..., Any])


def lowers(*op_types: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for op_type in op_types:
            assert op_type not in LOWERINGS, f"{op_type} is lowered twice"
            LOWERINGS[op_type] = Lowering(function)
        return function

    return register


def lowers_complex(*op_types: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FOR_COMPLEX.update(dict.fromkeys(op_types, function))
        return function

    return register
