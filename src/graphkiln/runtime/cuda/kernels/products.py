"""One kernel for convolutions and matrix products, in which every warp loads, multiplies and stores in turn."""

import functools

import numpy as np

from graphkiln.runtime.cuda.fusion import Group
from graphkiln.runtime.cuda.kernels.blocking import Blocking, shortlist
from graphkiln.runtime.cuda.kernels.code import Code
from graphkiln.runtime.cuda.kernels.matrices import Matrices, problem_of
from graphkiln.runtime.cuda.kernels.tactic import COUNTERS, SCRATCH, Call, Tactic, Target
from graphkiln.runtime.cuda.kernels.tail import Tail, is_constant_vector
from graphkiln.runtime.cuda.kernels.teams import team_tactics
from graphkiln.runtime.cuda.kernels.tiles import Tile, added
from graphkiln.runtime.cuda.kernels.types import BFLOAT16, FLOAT8, stored
from graphkiln.runtime.cuda.views import View

_MOST_PRELOADED = 64  # elements for each thread; with more, a residual would hold too many registers through the loop


def product_tactics(group: Group, target: Target) -> list[Tactic]:
    def calls(blocking: Blocking) -> list[Call]:
        return _Product(group, target, blocking).write()

    problem, in_teams = problem_of(group, target), team_tactics(group, target)
    blockings = shortlist(problem, target, has_rivals=bool(in_teams))
    return [Tactic(str(each), functools.partial(calls, each), each.scratch(problem)) for each in blockings] + in_teams


def dot(left: str, right: str, total: str, dtype: np.dtype, target: Target) -> str:
    """Its operands come from `multiplicand`."""
    if target.is_interpreted and dtype in (BFLOAT16, FLOAT8):  # it would multiply their bits
        return f"tl.dot({left}.to(tl.float32), {right}.to(tl.float32), {total})"
    if dtype == np.float32:
        return f'tl.dot({left}, {right}, {total}, input_precision="{"tf32" if target.tf32 else "ieee"}")'
    return f"tl.dot({left}, {right}, {total}{', out_dtype=tl.int32' * (dtype == np.int8)})"


def multiplicand(name: str, source: View | None, dtype: np.dtype, target: Target) -> str:
    """A tile from `source`, or from registers, as tensor cores take it."""
    name = name if source and source.dtype == dtype else stored(name, dtype)
    # They cut bits off. Unrounded, every layer would shrink its result a little, and depth adds that up.
    is_rounded = source and source.buffer.content is not None
    return f"to_tf32({name})" if dtype == np.float32 and target.tf32 and not is_rounded else name


class _Product:
    def __init__(self, group: Group, target: Target, blocking: Blocking) -> None:
        self.group, self.blocking, self.code = group, blocking, Code(group, target)
        self.matrices = Matrices.of(self.code, group, blocking)
        self.problem = self.matrices.problem

    def write(self) -> list[Call]:
        code, blocking, tiles = self.code, self.blocking, self.blocking.tiles(self.problem)
        if blocking.resident:
            code.wait_for_operands()
            with code.block(
                f"for block in tl.range({code.program_id()}, {code.number(tiles)}, tl.num_programs(0), flatten=True):"
            ):
                self._one_tile()
            code.let_next_start()
            tiles = blocking.resident * code.target.processors
        else:
            code.write(f"block = {code.program_id()}")
            self._one_tile()
        return [code.launch(self.matrices.name, (tiles, blocking.splits), blocking.warps, blocking.stages)]

    def _one_tile(self) -> None:
        code, blocking, matrices = self.code, self.blocking, self.matrices
        matrices.locate("block")
        tile = Tile(
            f"[{blocking.rows}, {blocking.columns}]",
            matrices.number_rows(f"tl.arange(0, {blocking.rows})[:, None]"),
            matrices.number_columns(f"tl.arange(0, {blocking.columns})[None, :]"),
        )
        matrices.begin(tile)
        tail = Tail(code, self.group, tile)
        if not blocking.resident:
            tail.preload(is_constant_vector)
            matrices.prefetch_weights(f"tl.arange(0, {32 * blocking.warps})")
            code.wait_for_operands()
            if blocking.rows * blocking.columns <= _MOST_PRELOADED * 32 * blocking.warps:
                tail.preload(lambda view: True)
        self._sum(tile)
        if not blocking.resident:
            code.let_next_start()  # any earlier, the next kernel's blocks would take the room that ours need
        columns = "first_column", f"first_column + {blocking.columns}"
        if blocking.splits == 1:
            tail.finish("total.to(tl.float32)", columns)
        else:
            with code.block(self._arrive()):
                self._join_splits()
                tail.finish("total.to(tl.float32)", columns)

    def _sum(self, tile: Tile) -> None:
        code, blocking, matrices = self.code, self.blocking, self.matrices
        steps, dtype, lanes = blocking.steps(self.problem), matrices.right.dtype, f"tl.arange(0, {blocking.depth})"

        def load(name: str, source: View, addresses: str, mask: str) -> str:
            code.write(f"{name} = tl.load({addresses}{f', {mask}, 0.0' * (mask != 'None')})")
            return multiplicand(name, source, dtype, code.target)

        code.write(f"total = tl.zeros({tile.shape}, tl.{matrices.sum_type.name})")
        with code.block(f"for step in range({steps}):"):
            code.write(f"stage = {f'tl.program_id(1) * {steps} + ' * (blocking.splits > 1)}step")
            left = load("left", matrices.left, *matrices.left_tile(tile, f"{lanes}[None, :]"))
            right = load("right", matrices.right, *matrices.right_tile(tile.column_mask, f"{lanes}[:, None]"))
            code.write(f"total = {dot(left, right, 'total', dtype, code.target)}")

    def _arrive(self) -> str:
        """Leave this block's share of the sum. Returns the test for being the last to do so."""
        code, blocking = self.code, self.blocking
        rows, columns, area = blocking.rows, blocking.columns, blocking.rows * blocking.columns
        sums = code.pointer(View(SCRATCH, self.matrices.sum_type, (), ()))
        code.write(f"""
            cell = tl.arange(0, {rows})[:, None] * {columns} + tl.arange(0, {columns})[None, :]
            shares = {sums} + block * {blocking.splits * area} + cell
            counter = {code.pointer(View(COUNTERS, np.dtype(np.int32), (), ()))} + block
            tl.store(shares + tl.program_id(1) * {area}, total)
            tl.debug_barrier()
        """)
        return f'if tl.atomic_add(counter, 1, sem="acq_rel") == {blocking.splits - 1}:'

    def _join_splits(self) -> None:
        """Always in the same order, so that the answer does not depend on which block came last."""
        area = self.blocking.rows * self.blocking.columns
        shares = (f'tl.load(shares + {split * area}, cache_modifier=".cg")' for split in range(self.blocking.splits))
        self.code.write(f"total = {added(shares)}\ntl.store(counter, 0)")
