"""The kernel for a reduction that needs a loop."""

import functools

from graphkiln.ir.values import dtype_of
from graphkiln.runtime.cuda.fusion import Group
from graphkiln.runtime.cuda.kernels import arithmetic
from graphkiln.runtime.cuda.kernels.code import Code
from graphkiln.runtime.cuda.kernels.tactic import Call, Tactic, Target, ceil_div, power_of_two
from graphkiln.runtime.cuda.kernels.tail import Tail
from graphkiln.runtime.cuda.kernels.tiles import Tile
from graphkiln.runtime.cuda.kernels.types import literal, working_type

_TILE_ELEMENTS = 4096


def reduction_tactics(group: Group, target: Target) -> list[Tactic]:
    [x] = group.indexed[group.nodes[0]]
    # A tile must be long in whichever direction memory runs.
    heights = (
        (1,)
        if x.order[-1] in group.frame.columns
        else (32, 16, 128) + (512,) * (group.frame.height >= 512 * target.processors)
    )
    return [
        Tactic(f"{rows} rows", functools.partial(_calls, group, target, rows))
        for rows in dict.fromkeys(min(rows, power_of_two(group.frame.height)) for rows in heights)
    ]


def _calls(group: Group, target: Target, rows: int) -> list[Call]:
    code, node, frame = Code(group, target), group.nodes[0], group.frame
    [x], dtype = group.indexed[node], dtype_of(node.outputs[0])
    columns = min(_TILE_ELEMENTS // rows, power_of_two(frame.width))
    tile = Tile(f"[{rows}, {columns}]", f"m < {code.number(frame.height)}", f"n < {frame.width}")
    fill = arithmetic.neutral(node.op_type, dtype)
    place = f"{code.pointer(x)} + ({tile.offset(frame, x.strides)} + {tile.zeros(frame)}), {tile.mask(frame)}"
    element = code.loaded(f"tl.load({place}, {literal(fill, dtype)})", x)
    code.write(f"m = ({code.program_id()} * {rows} + tl.arange(0, {rows}))[:, None]")
    code.wait_for_operands()
    code.let_next_start()
    code.write(f"""
        partial = {literal(fill, dtype, tile.shape)}
        for step in range({ceil_div(frame.width, columns)}):
            n = (step * {columns} + tl.arange(0, {columns}))[None, :]{".to(tl.int64)" * code.is_wide}
            partial = ({arithmetic.combined(node.op_type, "partial", element)}).to({working_type(dtype)})
    """)
    result = code.let(arithmetic.across_columns(node.op_type, "partial", dtype, frame.width))
    Tail(code, group, tile).finish(result)
    return [code.launch("reduce", (ceil_div(frame.height, rows), 1), warps=4)]
