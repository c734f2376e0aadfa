"""cuDNN and cuBLASLt, through PyTorch, for the layers where they time faster than our kernels."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from graphkiln.ir.values import attributes, dtype_of
from graphkiln.runtime.cuda.fusion import Group
from graphkiln.runtime.cuda.fusion.placing import VIEW_OPS
from graphkiln.runtime.cuda.geometry import Window
from graphkiln.runtime.cuda.kernels.maps import flat_launch
from graphkiln.runtime.cuda.kernels.matrices import problem_of
from graphkiln.runtime.cuda.kernels.tactic import SCRATCH, Call, LibraryCall, Tactic, Target
from graphkiln.runtime.cuda.views import View

SMALLEST_WORTH_TIMING = 5 * 10**8
"""Operations on tensor cores. Below this a layer is all latency, and ours has less."""


def library_tactics(group: Group, target: Target) -> list[Tactic]:
    node, problem = group.nodes[0], problem_of(group, target)
    views, dtype = group.indexed[node], dtype_of(node.outputs[0])
    if problem.operations * (1 if problem.uses_tensor_cores else 50) < SMALLEST_WORTH_TIMING:
        return []
    if node.op_type == "JoinedConv" or any(view.dtype != dtype or _is_awkward(view) for view in views):
        return []
    return _convolution_tactics(group, target) if node.op_type == "Conv" else _matmul_tactics(group, target)


def _is_awkward(view: View) -> bool:
    return any(view.strides[axis] <= 0 for axis in view.order) or view.offset * view.dtype.itemsize % 16 > 0


def _convolution_tactics(group: Group, target: Target) -> list[Tactic]:
    node = group.nodes[0]
    window, (x, weights) = Window.of(node), group.indexed[node]
    # cuDNN pads both sides alike, which is the same only if that neither adds nor loses a window.
    slack = [before - after for before, after in zip(window.before, window.after, strict=True)]
    if not all(0 <= extra < stride for extra, stride in zip(slack, window.strides, strict=True)):
        return []
    # With a size of 1, PyTorch cannot tell the layout, and would write the result in another.
    if target.is_interpreted or len(slack) != 2 or 1 in (x.shape[1], weights.shape[0], math.prod(x.shape[2:])):
        return []
    geometry, count = (window.before, window.strides, window.dilations), attributes(node).get("group", 1)

    def convolve(x: Any, weights: Any, result: Any) -> None:
        # Its algorithm is timed, and may not be one that sums in a different order each time.
        torch.cudnn_convolution(x, weights, *geometry, count, True, True, target.tf32, out=result)

    return [_then_tail("cuDNN", convolve, group, target)]


def _matmul_tactics(group: Group, target: Target) -> list[Tactic]:
    left, right = group.indexed[group.nodes[0]]
    height, width = group.frame.height, group.frame.width
    flat = left.reshaped((height, left.shape[-1])) if len(right.shape) == 2 else None
    if not flat or not (dense := _dense_layer(group)):
        return [_then_tail("cuBLAS", _multiply, group, target)]
    *bias, result = dense
    result = replace(result, shape=(height, width), strides=(width, 1))
    return [Tactic("cuBLASLt", lambda: [LibraryCall(_multiply, (flat, right, *bias, result))])]


def _multiply(left: Any, right: Any, *others: Any) -> None:
    *bias, result = others
    if bias:
        torch.addmm(*bias, left, right, out=result)
    else:
        torch.matmul(left, right, out=result)


def _dense_layer(group: Group) -> list[View] | None:
    """Any bias, and the destination, if the group does no more than add a bias."""
    work = [node for node in group.nodes[1:] if node.op_type not in VIEW_OPS and node.op_type != "Cast"]
    if [node.op_type for node in work] != ["Add"] * len(group.loads) or len(work) > 1 or len(group.stores) != 1:
        return None
    [(value, result)], dtype = group.stores, dtype_of(group.nodes[0].outputs[0])
    if {dtype_of(node.outputs[0]) for node in group.nodes} - {dtype, np.dtype(np.float32)} or result.dtype != dtype:
        return None
    if group.frames[value].window or not result.is_dense(group.frames[value].order) or _is_awkward(result):
        return None
    if not work:
        return [result]
    [bias], frame = group.loads.values(), group.frames[work[0].outputs[0]]
    spread = bias.broadcast(frame.shape)
    if bias.buffer.content is None or [axis for axis in spread.order if spread.strides[axis]] != list(frame.columns):
        return None
    is_whole = len(frame.columns) == 1 and bias.buffer.content.size == frame.width and bias.is_dense()
    return [View.of_constant(bias.buffer.content.reshape(-1).astype(dtype)), result] if is_whole else None


def _then_tail(name: str, function: Callable[..., Any], group: Group, target: Target) -> Tactic:
    node = group.nodes[0]
    dense = View.allocate(dtype_of(node.outputs[0]), group.frame.shape, group.frame.order)
    result = replace(dense, buffer=SCRATCH)

    def calls() -> list[Call]:
        return [LibraryCall(function, (*group.indexed[node], result)), flat_launch(group, target, 1024, result)]

    return Tactic(f"{name}, then the rest", calls, dense.buffer.nbytes)
