"""Each op that fusion knows, on PyTorch's tensors. Nothing here waits for the GPU, so all of it can be captured."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx_ir import Node
from torch.nn import functional

from graphkiln.ir import groups
from graphkiln.ir.values import attributes, dtype_of
from graphkiln.runtime.cuda.geometry import Window, fixed_shape, pads_before, picked_ranges, reduced_axes
from graphkiln.runtime.cuda.kernels.arithmetic import DEFAULTS, neutral
from graphkiln.runtime.cuda.kernels.attention import score_steps
from graphkiln.runtime.cuda.kernels.plain_selection import best, survivors
from graphkiln.runtime.cuda.kernels.types import is_floating

Tensor = Any


@dataclass(frozen=True)
class Context:
    node: Node
    tf32: bool
    fault: Tensor | None
    """Where to note bad data, if the node can meet any."""

    def __getitem__(self, name: str) -> Any:
        return (DEFAULTS.get(self.node.op_type, {}) | attributes(self.node)).get(name)

    @property
    def shape(self) -> tuple[int, ...]:
        return fixed_shape(self.node.outputs[0])

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.node.outputs[0])


def torch_type(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def evaluate(context: Context, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    op_type = context.node.op_type
    if op_type in ("Slice", "Split"):
        return [_picked(inputs[0], picks) for picks in picked_ranges(context.node)]
    if op_type == "Best":
        return best(*inputs, **attributes(context.node))
    return [_SAME[op_type](*inputs) if op_type in _SAME else _OTHERS[op_type](context, *inputs)]


def _picked(x: Tensor, picks: dict[int, range]) -> Tensor:
    for axis, picked in picks.items():
        x = x.narrow(axis, picked.start, len(picked))
    return x


def _divisor(context: Context, divisor: Tensor) -> Tensor:
    if context.fault is None:
        return divisor
    context.fault.copy_((divisor == 0).any())
    return divisor + (divisor == 0)


def _divide(context: Context, a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, _divisor(context, b), rounding_mode=None if is_floating(context.dtype) else "trunc")


def _cast(context: Context, x: Tensor) -> Tensor:
    wraps = x.is_floating_point() and context.dtype.kind in "iu" and context.dtype.itemsize < 4
    return x.int() if wraps else x


def _quantize(context: Context, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return x.clamp(-448, 448) if is_floating(context.dtype) else x.round().clamp(-128, 127)


def _reduce(context: Context, x: Tensor, *axes: Tensor) -> Tensor:
    along = sorted(reduced_axes(context.node), reverse=True)
    if context.node.op_type == "ReduceProd":
        return functools.reduce(torch.prod, along, x).reshape(context.shape)
    if context.node.op_type == "ReduceMean" and not x.is_floating_point():
        count = math.prod(x.shape[axis] for axis in along)
        return torch.div(x.sum(along, dtype=x.dtype), count, rounding_mode="trunc").reshape(context.shape)
    name = {"ReduceMax": "amax", "ReduceMin": "amin", "ReduceMean": "mean", "ReduceSum": "sum"}[context.node.op_type]
    return getattr(x, name)(along).reshape(context.shape)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], fill: float = 0) -> Tensor:
    """The pads are for the last axes."""
    pads = [each for pair in zip(before[::-1], after[::-1], strict=True) for each in pair]
    return functional.pad(x, pads, value=fill) if any(pads) else x


def _pad(context: Context, x: Tensor, fill: Tensor | None = None) -> Tensor:
    before = pads_before(context.node)
    after = [new - old - pad for new, old, pad in zip(context.shape, x.shape, before, strict=True)]
    inside = _padded(torch.ones_like(x, dtype=torch.bool), before, after)
    result = _padded(x.float() if x.element_size() == 1 and x.is_floating_point() else x, before, after)
    return result if fill is None else torch.where(inside, result, fill.reshape(()))


def _multiplicands(*tensors: Tensor) -> list[Tensor]:
    """8-bit levels are exact in float32, and in TF32."""
    return [each.float() if each.element_size() == 1 else each for each in tensors]


def _convolve(context: Context, x: Tensor, weights: Tensor, *more: Tensor) -> Tensor:
    window, (x, weights) = Window.of(context.node), _multiplicands(torch.cat([x, *more], 1) if more else x, weights)
    shared = list(map(min, window.before, window.after))
    x = _padded(x, *(np.subtract(pads, shared).tolist() for pads in (window.before, window.after)))
    geometry = window.strides, shared, window.dilations, False, [0] * len(shared), context["group"] or 1
    return torch._convolution(x, weights, None, *geometry, False, True, True, context.tf32)


def _pool(context: Context, x: Tensor) -> Tensor:
    window, is_max = Window.of(context.node), context.node.op_type == "MaxPool"

    def windows(x: Tensor, fill: float) -> Tensor:
        x = _padded(x, window.before, window.after, fill)
        for axis, (size, stride, gap) in enumerate(zip(window.sizes, window.strides, window.dilations, strict=True)):
            x = x.unfold(axis + 2, (size - 1) * gap + 1, stride)[..., ::gap]
        return x

    taps = list(range(-len(window.sizes), 0))
    x = x.float() if is_floating(context.dtype) and x.element_size() == 1 else x
    if is_max:
        return windows(x, neutral("ReduceMax", context.dtype)).amax(taps)
    counts = windows(torch.ones_like(x[:1, :1]), context["count_include_pad"] or 0).sum(taps)
    return windows(x, 0).sum(taps, dtype=torch.promote_types(x.dtype, torch.float32)) / counts


def _inside(context: Context, indices: Tensor, size: int) -> Tensor:
    indices = indices.long()
    wrapped = torch.where(indices < 0, indices + size, indices)
    if context.fault is not None:
        bad = torch.where((wrapped < 0) | (wrapped >= size), indices, 0)
        evidence = torch.where(bad.min() < 0, bad.min(), bad.max())
        context.fault.copy_(torch.where(evidence != 0, evidence, context.fault))
    return wrapped.clamp(0, size - 1)


def _gather(context: Context, table: Tensor, indices: Tensor) -> Tensor:
    axis = (context["axis"] or 0) % table.dim()
    indices = _inside(context, indices, table.shape[axis])
    if context.node.op_type == "GatherElements":
        return table.gather(axis, indices)
    return table.index_select(axis, indices.reshape(-1)).reshape(context.shape)


def _gather_points(context: Context, table: Tensor, indices: Tensor) -> Tensor:
    batch, trailing = context["batch_dims"] or 0, indices.dim() - 1
    rows = [
        torch.arange(table.shape[axis], device=table.device).reshape(-1, *[1] * (trailing - 1 - axis))
        for axis in range(batch)
    ]
    picks = [_inside(context, each, size) for each, size in zip(indices.unbind(-1), table.shape[batch:], strict=False)]
    # PyTorch would read an index with no axes on the host.
    return table[tuple(each[None] for each in (*rows, *picks))].reshape(context.shape)


def _attend(context: Context, query: Tensor, key: Tensor, value: Tensor, *masks: Tensor) -> Tensor:
    scores, others = query.float() @ key.float(), iter(masks)
    for op_type, place, count in score_steps(context.node):
        inputs = [scores if index == place else next(others) for index in range(count)]
        scores = torch.div(*inputs) if op_type == "Div" else _SAME[op_type](*inputs)
    return scores.softmax(-1).to(value.dtype) @ value


def _chain(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(function, inputs)


_LOWER_CASE = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Mul Neg Pow Reciprocal Relu Round
    Sigmoid Sin Sinh Sqrt Sub Tan Tanh Where
""".split()

_SAME: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _LOWER_CASE},
    **{name: getattr(functional, name.lower()) for name in ("HardSwish", "Mish", "Softplus", "Softsign")},
    **{
        kind + name: getattr(torch, f"bitwise_{name.lower()}")
        for name in ("And", "Not", "Or", "Xor")
        for kind in ("", "Bitwise")
    },
    "Clip": lambda x, low=None, high=None: x if low is None and high is None else x.clamp(low, high),
    "DequantizeLinear": lambda x, scale, zero=None: x.to(scale.dtype) * scale,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Identity": lambda x: x,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "MatMul": lambda left, right: torch.matmul(*_multiplicands(left, right)),
    "Max": _chain(torch.maximum),
    "Min": _chain(torch.minimum),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Sign": lambda x: torch.where(x != x, x, x.sign()),
    "Sum": _chain(torch.add),
}

_OTHERS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(groups.POOLS, _pool),
    **dict.fromkeys(groups.REDUCTIONS, _reduce),
    **dict.fromkeys(groups.RESHAPES, lambda context, x, *shape: x.reshape(context.shape)),
    "Attention": _attend,
    "BitShift": lambda context, a, b: a << b if context["direction"] == "LEFT" else a >> b,
    "Cast": _cast,
    "Conv": _convolve,
    "Div": _divide,
    "Elu": lambda context, x: functional.elu(x, context["alpha"]),
    "Gather": _gather,
    "GatherElements": _gather,
    "GatherND": _gather_points,
    "Gelu": lambda context, x: functional.gelu(x, approximate=context["approximate"] or "none"),
    "HardSigmoid": lambda context, x: (x * context["alpha"] + context["beta"]).clamp(0, 1),
    "IsInf": lambda context, x: (
        (x.isposinf() & bool(context["detect_positive"])) | (x.isneginf() & bool(context["detect_negative"]))
    ),
    "JoinedConv": _convolve,
    "LeakyRelu": lambda context, x: functional.leaky_relu(x, context["alpha"]),
    "Mod": lambda context, a, b: (torch.fmod if context["fmod"] else torch.remainder)(a, _divisor(context, b)),
    "Pad": _pad,
    "QuantizeLinear": _quantize,
    "Selu": lambda context, x: context["gamma"] * functional.elu(x, context["alpha"]),
    "Survivors": lambda context, *inputs: survivors(*inputs, **attributes(context.node)),
    "Transpose": lambda context, x: x.permute(context["perm"]),
}
