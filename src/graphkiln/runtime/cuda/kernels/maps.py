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
        sizes = [256] if height * width <= _SMALL else [1024, 512, 256] if height * width < 2**20 else [1024, 2048]
        return [Tactic(f"{size} elements", functools.partial(_flat_calls, group, target, size)) for size in sizes]
    row = power_of_two(width)
    counts = {
        max(1, min(elements // row, power_of_two(ceil_div(height, target.processors)))) for elements in (1024, 4096)
    }
    shares = (256,) if height * width <= _SMALL else (256, 1024)  # elements for each warp
    forms = sorted({(rows, min(max(rows * row // each, 1), 16), 1) for rows in counts for each in shares})
    if height > 16 * target.processors * min(counts):
        forms += [(*forms[0][:2], rounds) for rounds in (2, 4, 8)]
    return [
        Tactic("{} rows, {} warps, {} rounds".format(*form), functools.partial(_row_calls, group, target, *form))
        for form in forms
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


def _row_calls(group: Group, target: Target, rows: int, warps: int, rounds: int) -> list[Call]:
    """Over several `rounds`, a norm's weights stay in registers. Read for each row, they would outweigh it."""
    code, height, width = Code(group, target), group.frame.height, group.frame.width
    columns = power_of_two(width)
    code.write(f"n = tl.arange(0, {columns})[None, :]")
    tile = Tile(f"[{rows}, {columns}]", f"m < {code.number(height)}", f"n < {width}" if width < columns else None)
    if rounds == 1:
        code.write(f"m = {code.run_of(code.program_id(), rows)}[:, None]")
        _begin(code, group, tile).finish()
    else:
        tail = _begin(code, group, tile, by_row=False)
        with code.block(f"for step in tl.range({rounds}, num_stages=3):"):
            code.write(f"m = {code.run_of(f'{code.program_id()} * {rounds} + step', rows)}[:, None]")
            tail.finish()
    return [code.launch("rows", (ceil_div(height, rows * rounds), 1), warps)]


def _begin(code: Code, group: Group, tile: Tile, *, by_row: bool = True) -> Tail:
    tail = Tail(code, group, tile)
    tail.preload(is_constant_vector, by_row=by_row)
    code.wait_for_operands()
    code.let_next_start()
    return tail
