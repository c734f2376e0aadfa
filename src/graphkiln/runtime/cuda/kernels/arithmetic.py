"""Each elementwise op as an expression. Operands are variables in their working types."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir.values import attributes, dtype_of, operands
from graphkiln.runtime.cuda.kernels.types import is_floating, is_narrow_float, literal, stored, widened, working_type

_MAXIMUM = "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)"
_MINIMUM = "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)"
_SOFTPLUS = "(tl.where({0} > 0, {0}, 0) + libdevice.log1p(tl.exp(-tl.abs({0}))))"

_TEMPLATES = {
    **{
        name: f"libdevice.{name.lower()}({{0}})"
        for name in "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan Tanh".split()
    },
    **{name: f"tl.{name.lower()}({{0}})" for name in "Abs Ceil Cos Erf Exp Floor Log Sin".split()},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in [("Add", "+"), ("Sum", "+"), ("Sub", "-"), ("Mul", "*")]},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in [("Equal", "=="), ("Greater", ">"), ("Less", "<")]},
    **{f"{name}OrEqual": f"{{0}} {sign}= {{1}}" for name, sign in [("Greater", ">"), ("Less", "<")]},
    **{
        kind + name: f"{{0}} {sign} {{1}}"
        for name, sign in [("And", "&"), ("Or", "|"), ("Xor", "^")]
        for kind in ("", "Bitwise")
    },
    "BitwiseNot": "{0} ^ ({zero} - {one})",
    "Elu": "tl.where({0} < 0, {alpha} * libdevice.expm1({0}), {0})",
    "HardSigmoid": _MINIMUM.format(_MAXIMUM.format("{0} * {alpha} + {beta}", "{zero}"), "{one}"),
    "HardSwish": "{0} * tl.minimum(tl.maximum({0} / 6 + 0.5, {zero}), {one})",
    "IsNaN": "{0} != {0}",
    "LeakyRelu": "tl.where({0} < 0, {0} * {alpha}, {0})",
    "Max": _MAXIMUM,
    "Min": _MINIMUM,
    "Mish": f"{{0}} * libdevice.tanh({_SOFTPLUS})",
    "Not": "{0} == 0",
    "Pow": "libdevice.pow({0}, {1}.to({type}))",
    "PRelu": "tl.where({0} < 0, {0} * {1}, {0})",
    "Relu": _MAXIMUM.format("{0}", "{zero}"),
    "Round": "libdevice.rint({0})",
    "Selu": "{gamma} * tl.where({0} < 0, {alpha} * libdevice.expm1({0}), {0})",
    "Sigmoid": "1 / (1 + tl.exp(-{0}))",
    "Sign": "tl.where({0} > 0, {one}, tl.where({0} < 0, {zero} - {one}, {0}))",
    "Softplus": _SOFTPLUS,
    "Softsign": "{0} / (1 + tl.abs({0}))",
    "Where": "tl.where({0}, {1}, {2})",
}

DEFAULTS: dict[str, dict[str, float]] = {
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "IsInf": {"detect_negative": 1, "detect_positive": 1},
    "LeakyRelu": {"alpha": 0.01},
    "Selu": {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
}

# A step in these would turn the extra bits that a half float has in a register into a different answer.
_DISCONTINUOUS = frozenset("Ceil Equal Floor Greater GreaterOrEqual IsInf Less LessOrEqual Mod Round Sign".split())

Names = Sequence[str | None]


def is_continuous(node: Node) -> bool:
    return node.op_type not in _DISCONTINUOUS and (node.op_type != "Cast" or is_floating(dtype_of(node.outputs[0])))


def expression(node: Node, names: Names, *, ends_narrow: bool) -> str:
    """A result that `ends_narrow` loses its last bits when it is stored, so it need not have them."""
    dtype = dtype_of(operands(node)[-1 if node.op_type == "Where" else 0])
    if ends_narrow and node.op_type in _QUICK and working_type(dtype) == "tl.float32":
        return _QUICK[node.op_type](node, names)
    if node.op_type == "Relu" and _only_becomes_int8(node.outputs[0]):
        return f"tl.maximum({names[0]}, 0.0)"  # a NaN ends as 0 either way, and this form is free with the rounding
    if is_narrow_float(dtype) and not is_continuous(node):
        names = [widened(stored(str(name), dtype), dtype) for name in names]
    if node.op_type in _SPECIAL:
        return _SPECIAL[node.op_type](node, dtype, names)
    numbers = {"zero": 0, "one": 1, **DEFAULTS.get(node.op_type, {}), **attributes(node)}
    fields = {name: literal(number, dtype) for name, number in numbers.items()} | {"type": working_type(dtype)}
    template = _TEMPLATES[node.op_type]
    if node.op_type in ("Max", "Min", "Sum"):
        return functools.reduce(lambda a, b: f"({template.format(a, b)})", map(str, names))
    return template.format(*names, **fields)


def _only_becomes_int8(value: Value) -> bool:
    readers = value.consumers()
    is_read_so = all(node.op_type == "QuantizeLinear" and dtype_of(node.outputs[0]) == np.int8 for node in readers)
    return is_read_so and not value.is_graph_output()


def divide(a: str | None, b: str | None, dtype: np.dtype) -> str:
    """The language's own `/` is two units in the last place off, which shows after a floor."""
    if not is_floating(dtype):
        return f"{a} // {_nonzero(b, dtype)}"
    return f"{a} / {b}" if dtype == np.float64 else f"tl.div_rn(*tl.broadcast({a}, {b}))"


def _nonzero(divisor: str | None, dtype: np.dtype) -> str:
    """A zero divisor is reported by a check. Lanes past a tile's edge hold zeros too."""
    return f"tl.where({divisor} == 0, {literal(1, dtype)}, {divisor})"


def _cast(node: Node, source: np.dtype, names: Names) -> str:
    target = dtype_of(node.outputs[0])
    if target == np.bool_:
        return f"{names[0]} != 0"
    if is_floating(source) and not is_floating(target) and target.itemsize < 4:
        return stored(f"{names[0]}.to(tl.int32)", target)  # it wraps, as on a CPU, and does not saturate
    return widened(stored(str(names[0]), target), target)


def _quantize(node: Node, source: np.dtype, names: Names) -> str:
    """Its scale is 1 by now."""
    target = dtype_of(node.outputs[0])
    return f"to_int8({names[0]})" if target == np.int8 else widened(stored(str(names[0]), target), target)


def _clip(node: Node, dtype: np.dtype, names: Names) -> str:
    result = str(names[0])
    for template, bound in zip((_MAXIMUM, _MINIMUM), names[1:], strict=False):
        result = template.format(result, bound) if bound else result
    return result


def _mod(node: Node, dtype: np.dtype, names: Names) -> str:
    a, b = names
    if is_floating(dtype):
        return f"libdevice.fmod({a}, {b})"
    rest = f"({a} % {_nonzero(b, dtype)})"
    if attributes(node).get("fmod") or dtype.kind == "u":
        return rest
    return f"tl.where(({rest} != 0) & (({rest} < 0) != ({b} < 0)), {rest} + {b}, {rest})"


def _is_infinite(node: Node, dtype: np.dtype, names: Names) -> str:
    attrs = DEFAULTS["IsInf"] | attributes(node)
    signs = [sign for sign, flag in (("", "detect_positive"), ("-", "detect_negative")) if attrs[flag]]
    return " | ".join(f'({names[0]} == float("{sign}inf"))' for sign in signs) or f"{names[0]} < {names[0]}"


def _gelu(node: Node, dtype: np.dtype, names: Names) -> str:
    [x] = names
    if attributes(node).get("approximate") == "tanh":
        return f"{x} / (1 + tl.exp({x} * (-1.5957691216057308 - 0.07135481627260025 * {x} * {x})))"
    return f"0.5 * {x} * (1 + tl.erf({x} * {literal(0.5**0.5, dtype)}))"


def _quick_gelu(node: Node, names: Names) -> str:
    """The exact form's curve is a fit, within 3e-5."""
    [x] = names
    square = f"tl.minimum({x} * {x}, 36.0)"
    inner = f"0.7975078 + {square} * (0.03700567 - 0.0003515178 * {square})"
    if attributes(node).get("approximate") == "tanh":
        inner = f"0.7978846 + 0.03567741 * {x} * {x}"
    return f"0.5 * {x} + 0.5 * {x} * quick_tanh({x} * ({inner}))"


def _shift(node: Node, dtype: np.dtype, names: Names) -> str:
    sign = "<<" if attributes(node)["direction"] == "LEFT" else ">>"
    return f"{names[0]} {sign} {names[1]}"


_SPECIAL: dict[str, Callable[[Node, np.dtype, Names], str]] = {
    "BitShift": _shift,
    "Cast": _cast,
    "Clip": _clip,
    "DequantizeLinear": lambda node, dtype, names: f"{names[0]}.to(tl.float32) * {names[1]}",
    "Div": lambda node, dtype, names: divide(names[0], names[1], dtype),
    "Gelu": _gelu,
    "IsInf": _is_infinite,
    "Mod": _mod,
    # The language negates by subtracting from zero, which loses the sign of a zero.
    "Neg": lambda node, dtype, names: f"{names[0]} * {literal(-1, dtype)}",
    "QuantizeLinear": _quantize,
    "Reciprocal": lambda node, dtype, names: divide(literal(1, dtype), names[0], dtype),
    "Sqrt": lambda node, dtype, names: f"tl.{'sqrt' if dtype == np.float64 else 'sqrt_rn'}({names[0]})",
}

_QUICK: dict[str, Callable[[Node, Names], str]] = {
    "Div": lambda node, names: f"{names[0]} / {names[1]}",
    "Gelu": _quick_gelu,
    "Reciprocal": lambda node, names: f"1 / {names[0]}",
    "Sigmoid": lambda node, names: f"1 / (1 + tl.exp2({names[0]} * -1.4426950408889634))",
}

_COMBINE = {"ReduceMax": "largest", "ReduceMin": "smallest", "ReduceProd": "product"}


def neutral(op_type: str, dtype: np.dtype) -> float:
    """The element that leaves a reduction as it is."""
    if op_type not in ("ReduceMax", "ReduceMin"):
        return op_type == "ReduceProd"
    if dtype == np.bool_:
        return op_type == "ReduceMin"
    bounds = (-np.inf, np.inf) if is_floating(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bounds[op_type == "ReduceMin"]


def combined(op_type: str, a: str, b: str) -> str:
    return f"{_COMBINE[op_type]}({a}, {b})" if op_type in _COMBINE else f"{a} + {b}"


def across_columns(op_type: str, tile: str, dtype: np.dtype, count: int) -> str:
    total = f"tl.reduce({tile}, 1, {_COMBINE[op_type]})" if op_type in _COMBINE else f"tl.sum({tile}, 1)"
    total = f"{total}[:, None].to({working_type(dtype)})"
    return divide(total, literal(count, dtype), dtype) if op_type == "ReduceMean" else total
