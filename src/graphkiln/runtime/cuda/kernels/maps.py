"""Kernels that compute each element on its own, or each row: activations, pools, lookups, softmax and layer norms."""

import functools
import math

from graphkiln.ir import groups as op_groups
from graphkiln.runtime.cuda.fusion import Group
from graphkiln.runtime.cuda.kernels.code import Code
from graphkiln.runtime.cuda.kernels.tactic import Call, Launch, Tactic, Target, ceil_div, power_of_two
from graphkiln.runtime.cuda.kernels.tail import Tail, is_constant_vector
from graphkiln.runtime.cuda.kernels.tiles import Tile
from graphkiln.runtime.cuda.views import View

_SMALL = 4096  # elements, below which there is nothing to tune


def map_tactics(group: Group, target: Target) -> list[Tactic]:
    height, width = group.frame.height, group.frame.width
    if not any(node.op_type in op_groups.REDUCTIONS for node in group.nodes):
        sizes = [256] if height * width <= _SMALL else [1024, 512] + [256] * (height * width < 2**20)
        return [Tactic(f"{size} elements", functools.partial(_flat_calls, group, target, size)) for size in sizes]
    row = power_of_two(width)
    counts = {
        max(1, min(elements // row, power_of_two(ceil_div(height, target.processors)))) for elements in (1024, 4096)
    }
    return [
        Tactic(f"{rows} rows, {warps} warps", functools.partial(_row_calls, group, target, rows, warps))
        for rows in sorted(counts)
        for warps in sorted(
            {min(max(rows * row // each, 1), 16) for each in ((256,) if height * width <= _SMALL else (256, 1024))}
        )
    ]


def _flat_calls(group: Group, target: Target, size: int) -> list[Call]:
    return [flat_launch(group, target, size)]


def flat_launch(group: Group, target: Target, size: int, first: View | None = None) -> Launch:
    """With `first`, the group's first node has been computed elsewhere, and its result lies there."""
    code, width = Code(group, target), group.frame.width
    total = group.frame.height * width
    whole = math.gcd(total, 16)  # lets the compiler see that the mask never splits a vector
    code.write(f"""
        i = {code.run_of(code.program_id(), size)}
        inside = i < {code.number(total // whole)} * {whole}
        m = i // {width}
        n = i % {width}
    """)
    tail = _begin(code, group, Tile(f"[{size}]", "inside", is_flat=True))
    tail.finish(tail.load(first, group.frame) if first else None)
    return code.launch("map", (ceil_div(total, size), 1), warps=4)


def _row_calls(group: Group, target: Target, rows: int, warps: int) -> list[Call]:
    code, height, width = Code(group, target), group.frame.height, group.frame.width
    columns = power_of_two(width)
    code.write(f"""
        m = {code.run_of(code.program_id(), rows)}[:, None]
        n = tl.arange(0, {columns})[None, :]
    """)
    tile = Tile(f"[{rows}, {columns}]", f"m < {code.number(height)}", f"n < {width}" if width < columns else None)
    _begin(code, group, tile).finish()
    return [code.launch("rows", (ceil_div(height, rows), 1), warps)]


def _begin(code: Code, group: Group, tile: Tile) -> Tail:
    tail = Tail(code, group, tile)
    tail.preload(is_constant_vector)
    code.wait_for_operands()
    code.let_next_start()
    return tail
