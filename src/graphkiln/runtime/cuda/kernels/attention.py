"""softmax(query @ key, scaled and masked) @ value, without ever storing the scores."""

import functools
import math

from onnx_ir import Node

from graphkiln.ir.values import attributes
from graphkiln.runtime.cuda.fusion import Group
from graphkiln.runtime.cuda.kernels.code import Code
from graphkiln.runtime.cuda.kernels.products import dot, multiplicand
from graphkiln.runtime.cuda.kernels.tactic import Call, Tactic, Target, ceil_div, power_of_two
from graphkiln.runtime.cuda.kernels.tail import Tail
from graphkiln.runtime.cuda.kernels.tiles import Tile, added, runs, terms
from graphkiln.runtime.cuda.kernels.types import widened
from graphkiln.runtime.cuda.views import View

_STEPS = {"Add": "{} + {}", "Div": "{} / {}", "Mul": "{} * {}", "Sub": "{} - {}", "Where": "tl.where({}, {}, {})"}
SCORE_OPS = tuple(_STEPS)
"""What may be done to the scores before the softmax."""
WIDEST_HEAD = 128

_HALF_SIDES = [(64, 64), (64, 32), (32, 128), (16, 128), (64, 128), (128, 64), (128, 128)]  # queries and keys
_LOG2_E = math.log2(math.e)


def score_steps(node: Node) -> list[tuple[str, int, int]]:
    """Each step's op, the place of the scores among its operands, and their number. The others are the node's masks."""
    steps = (step.split(":") for step in attributes(node)["steps"].split())
    return [(op_type, int(place), _STEPS[op_type].count("{}")) for op_type, place in steps]


def attention_tactics(group: Group, target: Target) -> list[Tactic]:
    query, key, *_ = group.indexed[group.nodes[0]]
    sides = _HALF_SIDES if query.dtype.itemsize == 2 else [(32, 32), (16, 32)]
    limits = [max(16, power_of_two(size)) for size in (query.shape[-2], key.shape[-1])]
    return [
        Tactic(f"{rows}x{keys}", functools.partial(_calls, group, target, rows, keys))
        for rows, keys in dict.fromkeys((min(rows, limits[0]), min(keys, limits[1])) for rows, keys in sides)
    ]


def _calls(group: Group, target: Target, rows: int, keys: int) -> list[Call]:
    code, node, shape = Code(group, target), group.nodes[0], group.frame.shape
    query, key, value, *masks = group.indexed[node]
    (queries, depth), length, width = query.shape[-2:], key.shape[-1], shape[-1]
    padded_depth, padded_width = (max(16, power_of_two(size)) for size in (depth, width))
    down = ceil_div(queries, rows)

    def load(view: View, first: tuple[str, int], second: tuple[str, int], is_mask: bool = False) -> str:
        """A tile of one head's matrix. Each of its two axes is given as the indices and their limit."""
        view = view.broadcast((*shape[:-2], first[1], second[1]))
        offsets, inside = terms("head", runs(zip(view.shape[:-2], view.strides, strict=False))), []
        for (index, limit), stride in zip((first, second), view.strides[-2:], strict=True):
            if stride or not is_mask:
                offsets.append(f"{index} * {stride}")
                inside.append(f"({index} < {limit})")
        masking = f", {'&'.join(inside)}, 0" if inside else ""
        return f"tl.load({code.pointer(view)} + ({added(offsets)}){masking})"

    def product(left: str, right: str, views: tuple[View | None, View], total: str) -> str:
        factors = (
            multiplicand(name, view, query.dtype, target) for name, view in zip((left, right), views, strict=True)
        )
        return dot(next(factors), next(factors), total, query.dtype, target)

    code.write(f"""
        block = {code.program_id()}
        head = block // {down}
        row = (block % {down} * {rows} + tl.arange(0, {rows}))[:, None]
        m = head * {queries} + row
        n = tl.arange(0, {padded_width})[None, :]
        d = tl.arange(0, {padded_depth})
    """)
    code.wait_for_operands()
    code.let_next_start()
    code.write(f"""
        query = {load(query, ("row", queries), ("d[None, :]", depth))}
        peak = tl.full([{rows}, 1], float("-inf"), tl.float32)
        mass = tl.zeros([{rows}, 1], tl.float32)
        total = tl.zeros([{rows}, {padded_width}], tl.float32)
    """)
    with code.block(f"for step in range({ceil_div(length, keys)}):"):
        code.write(f"""
            j = step * {keys} + tl.arange(0, {keys})
            key = {load(key, ("d[:, None]", depth), ("j[None, :]", length))}
            value = {load(value, ("j[:, None]", length), ("n", width))}
            score = {product("query", "key", (query, key), "None")}
        """)
        loaded = (widened(load(view, ("row", queries), ("j[None, :]", length), True), view.dtype) for view in masks)
        for op_type, place, count in score_steps(node):
            names = ["score" if index == place else next(loaded) for index in range(count)]
            code.write(f"score = {_STEPS[op_type].format(*names)}")
        code.write(f"""
            score = tl.where(j[None, :] < {length}, score, float("-inf"))
            higher = tl.maximum(peak, tl.max(score, 1)[:, None])
            base = tl.where(higher == float("-inf"), 0.0, higher)
            weight = tl.exp2((score - base) * {_LOG2_E})
            decay = tl.exp2((peak - base) * {_LOG2_E})
            mass = mass * decay + tl.sum(weight, 1)[:, None]
            total = {product("weight", "value", (None, value), "total * decay")}
            peak = higher
        """)
    tile = Tile(f"[{rows}, {padded_width}]", f"row < {queries}", f"n < {width}")
    Tail(code, group, tile).finish(code.let("total / mass"))
    return [code.launch("attention", (math.prod(shape[:-2]) * down, 1), warps=max(rows // 16, 4), stages=3)]
