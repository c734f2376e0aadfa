"""One kernel for convolutions and matrix products. A convolution gathers its left matrix as it goes."""

import functools
import math

import numpy as np

from graphkiln.ir.values import attributes
from graphkiln.runtime.cuda.fusion import Group
from graphkiln.runtime.cuda.geometry import Window
from graphkiln.runtime.cuda.kernels.blocking import Blocking, Problem, shortlist
from graphkiln.runtime.cuda.kernels.code import Code
from graphkiln.runtime.cuda.kernels.indexed import window_origin, window_start, window_tap
from graphkiln.runtime.cuda.kernels.tactic import COUNTERS, SCRATCH, Call, Tactic, Target, ceil_div
from graphkiln.runtime.cuda.kernels.tail import Tail, is_constant_vector
from graphkiln.runtime.cuda.kernels.tiles import Tile, added, all_of, runs, terms
from graphkiln.runtime.cuda.kernels.types import BFLOAT16, FLOAT8, stored
from graphkiln.runtime.cuda.views import View

_MOST_PRELOADED = 64  # elements for each thread; with more, a residual would hold too many registers through the loop
_CACHE_LINE = 128


def product_tactics(group: Group, target: Target) -> list[Tactic]:
    writer = {"Conv": _Convolution, "JoinedConv": _JoinedConvolution, "MatMul": _MatrixProduct}[group.nodes[0].op_type]

    def calls(blocking: Blocking) -> list[Call]:
        return writer(group, target, blocking).write()

    problem = problem_of(group, target)
    return [
        Tactic(str(each), functools.partial(calls, each), each.scratch(problem)) for each in shortlist(problem, target)
    ]


def problem_of(group: Group, target: Target) -> Problem:
    node, frame = group.nodes[0], group.frame
    left, right, *_ = group.indexed[node]
    dtype = right.dtype
    kind = dtype.itemsize, dtype != np.float32 or target.tf32
    if node.op_type != "MatMul":
        count = attributes(node).get("group", 1)
        return Problem(count, frame.height, frame.width // count, math.prod(right.shape[1:]), *kind)
    count = math.prod(frame.shape[:-2]) if math.prod(right.shape[:-2]) > 1 else 1
    return Problem(count, frame.height // count, frame.width, left.shape[-1], *kind)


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
    """Subclasses say which tile a block has, and where its left and right matrices are."""

    name: str

    def __init__(self, group: Group, target: Target, blocking: Blocking) -> None:
        self.group, self.blocking, self.problem = group, blocking, problem_of(group, target)
        self.code = Code(group, target)
        self.left, self.right, *self.more = group.indexed[group.nodes[0]]
        self._sum_type = np.dtype(np.int32 if self.right.dtype == np.int8 else np.float32)

    def locate(self) -> Tile:
        """Set `m` and `n` from `place` and `first_column`, and whatever does not change through the loop."""
        raise NotImplementedError

    def operands(self, tile: Tile) -> tuple[tuple[str, list[str | None]], str]:
        """For step number `stage`, which covers `k`: the left addresses and their masks, and the right offsets."""
        raise NotImplementedError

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
        return [code.launch(self.name, (tiles, blocking.splits), blocking.warps, blocking.stages)]

    def _one_tile(self) -> None:
        code, blocking = self.code, self.blocking
        across = ceil_div(self.problem.columns, blocking.columns)
        code.write(f"""
            place = block // {across}
            first_column = block % {across} * {blocking.columns}
        """)
        tile = self.locate()
        tail = Tail(code, self.group, tile)
        if not blocking.resident:
            tail.preload(is_constant_vector)
            self._prefetch_weights()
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
        code, blocking, depth = self.code, self.blocking, self.problem.depth
        steps = blocking.steps(self.problem)
        overhangs = steps * blocking.splits * blocking.depth > depth
        dtype = self.right.dtype
        factors = (multiplicand(*each, dtype, code.target) for each in (("left", self.left), ("right", self.right)))
        code.write(f"total = tl.zeros({tile.shape}, tl.{self._sum_type.name})")
        with code.block(f"for step in range({steps}):"):
            first_step = f"tl.program_id(1) * {steps} + " if blocking.splits > 1 else ""
            code.write(f"""
                stage = {first_step}step
                k = {code.run_of("tl.cast(stage, tl.int64)" if code.is_wide else "stage", blocking.depth)}
            """)
            (left, left_masks), right = self.operands(tile)
            left_mask = all_of([tile.row_mask, *left_masks, f"k[None, :] < {depth}" if overhangs else None])
            right_mask = all_of([tile.column_mask, f"k[:, None] < {depth}" if overhangs else None])
            code.write(f"""
                left = tl.load({left}, {left_mask}, 0.0)
                right = tl.load({code.pointer(self.right)} + ({right}){f", {right_mask}, 0.0" * (right_mask != "None")})
                total = {dot(next(factors), next(factors), "total", dtype, code.target)}
            """)

    def _prefetch_weights(self) -> None:
        """While the kernel before is still running, the blocks share out the work of bringing them into the cache."""
        code, threads = self.code, self.blocking.warps * 32
        blocks = self.blocking.tiles(self.problem) * self.blocking.splits
        if not (code.target.overlaps and self.right.buffer.content is not None):
            return
        if blocks > 2 * code.target.processors:
            return
        lines, step = ceil_div(self.right.buffer.nbytes, _CACHE_LINE), _CACHE_LINE // self.right.dtype.itemsize
        code.write(f"""
            mine = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * {threads}
            for line in range(mine, {lines}, tl.num_programs(0) * tl.num_programs(1) * {threads}):
                prefetch({code.pointer(self.right)} + tl.minimum(line + tl.arange(0, {threads}), {lines - 1}) * {step})
        """)

    def _arrive(self) -> str:
        """Leave this block's share of the sum. Returns the test for being the last to do so."""
        code, blocking = self.code, self.blocking
        rows, columns, area = blocking.rows, blocking.columns, blocking.rows * blocking.columns
        sums = code.pointer(View(SCRATCH, self._sum_type, (), ()))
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

    def _tile(self, row_mask: str, column: str) -> Tile:
        ragged = self.problem.columns % self.blocking.columns
        column_mask = f"{column} < {self.problem.columns}" if ragged else None
        return Tile(f"[{self.blocking.rows}, {self.blocking.columns}]", row_mask, column_mask)


class _Convolution(_Product):
    name = "conv"

    def locate(self) -> Tile:
        code, blocking, groups, frame = self.code, self.blocking, self.problem.count, self.group.frame
        code.write(
            f"""
            m = {code.run_of(f"place // {groups}", blocking.rows)}[:, None]
            column = (first_column + tl.arange(0, {blocking.columns}))[None, :]
            first_column += place % {groups} * {self.problem.columns}
            n = column + place % {groups} * {self.problem.columns}
        """
            if groups > 1
            else f"""
            m = {code.run_of("place", blocking.rows)}[:, None]
            n = (first_column + tl.arange(0, {blocking.columns}))[None, :]
        """
        )
        tile = self._tile(f"m < {code.number(self.problem.rows)}", "column" if groups > 1 else "n")
        self.window = window = Window.of(self.group.nodes[0])
        self.origin = window_origin(code, tile, frame, window)
        if any(window.before):
            start = window_start(tile, frame, self.left, self.origin)
        else:  # often a plain multiple of `m`
            strides = np.multiply(self.left.strides, (1, 0, *window.strides)).tolist()
            start = tile.offset(frame, strides)
        first_channel = f" + place % {groups} * {self.right.shape[1] * self.left.strides[1]}" * (groups > 1)
        code.write(f"corner = {start} + m * 0{first_channel}")
        return tile

    def operands(self, tile: Tile) -> tuple[tuple[str, list[str | None]], str]:
        channels, depth = self.right.shape[1], self.blocking.depth
        if channels == self.problem.depth:
            self.code.write("tap = 0\nchannel = k[None, :]")
        elif channels % depth == 0:  # a step lies within one tap, which spares a division for each element
            self.code.write(f"""
                tap = stage // {channels // depth}
                channel = (stage % {channels // depth} * {depth} + tl.arange(0, {depth}))[None, :]
            """)
        else:
            self.code.write(f"tap = k[None, :] // {channels}\nchannel = k[None, :] % {channels}")
        offset, inside = window_tap(self.code, self.left, self.window, self.origin, "tap")
        left = f"{self.code.pointer(self.left)} + (corner + ({offset} + channel * {self.left.strides[1]}))"
        return (left, list(inside)), f"n * {self.problem.depth} + k[:, None]"


class _JoinedConvolution(_Product):
    """1x1, over the channels of two pictures."""

    name = "joined_conv"

    def locate(self) -> Tile:
        self.code.write(f"""
            m = {self.code.run_of("place", self.blocking.rows)}[:, None]
            n = (first_column + tl.arange(0, {self.blocking.columns}))[None, :]
        """)
        return self._tile(f"m < {self.code.number(self.problem.rows)}", "n")

    def operands(self, tile: Tile) -> tuple[tuple[str, list[str | None]], str]:
        channels, addresses = self.left.shape[1], []
        for view, skipped in ((self.left, 0), (self.more[0], channels)):
            pixel = tile.offset(self.group.frame, (view.strides[0], 0, *view.strides[2:]))
            addresses.append(f"{self.code.pointer(view)} + ({pixel} + m * 0 + (k[None, :] - {skipped}))")
        return (
            f"tl.where(k[None, :] < {channels}, {', '.join(addresses)})",
            [],
        ), f"n * {self.problem.depth} + k[:, None]"


class _MatrixProduct(_Product):
    name = "matmul"

    def locate(self) -> Tile:
        code, blocking, frame = self.code, self.blocking, self.group.frame
        code.write(f"n = (first_column + tl.arange(0, {blocking.columns}))[None, :]")
        if self.problem.count == 1:
            code.write(f"m = {code.run_of('place', blocking.rows)}[:, None]\nright_start = 0")
            tile = self._tile(f"m < {code.number(self.problem.rows)}", "n")
        else:
            down = ceil_div(self.problem.rows, blocking.rows)
            right = self.right.broadcast((*frame.shape[:-2], *self.right.shape[-2:]))
            code.write(f"""
                batch = place // {down}
                row = (place % {down} * {blocking.rows} + tl.arange(0, {blocking.rows}))[:, None]
                m = batch * {self.problem.rows} + row
                right_start = {added(terms("batch", runs(zip(right.shape[:-2], right.strides, strict=False))))}
            """)
            tile = self._tile(f"row < {self.problem.rows}", "n")
        left = self.left.broadcast((*frame.shape[:-1], self.problem.depth))
        code.write(f"left_start = {tile.offset(frame, (*left.strides[:-1], 0))} + m * 0")
        return tile

    def operands(self, tile: Tile) -> tuple[tuple[str, list[str | None]], str]:
        down, across = self.right.strides[-2:]
        left = f"{self.code.pointer(self.left)} + (left_start + k[None, :] * {self.left.strides[-1]})"
        return (left, []), f"right_start + k[:, None] * {down} + n * {across}"
