"""Where a product's left and right matrices are. A convolution gathers its left one as it goes.

`lanes` is always an expression for the places within a tile, along one of its two axes.
"""

import math
from collections.abc import Iterator

import numpy as np

from graphkiln.ir.values import attributes
from graphkiln.runtime.cuda.fusion import Group
from graphkiln.runtime.cuda.geometry import Window
from graphkiln.runtime.cuda.kernels.blocking import Blocking, Problem
from graphkiln.runtime.cuda.kernels.code import Code
from graphkiln.runtime.cuda.kernels.indexed import window_origin, window_start, window_tap
from graphkiln.runtime.cuda.kernels.tactic import Target, ceil_div
from graphkiln.runtime.cuda.kernels.tiles import Tile, added, all_of, runs, terms

_CACHE_LINE = 128
_WINDOW_BITS = 30
_PAST_THE_END = 1 << _WINDOW_BITS  # set for every row, so that a test of all bits fails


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


class Matrices:
    name: str

    def __init__(self, code: Code, group: Group, blocking: Blocking) -> None:
        self.code, self.group, self.blocking = code, group, blocking
        self.problem = problem_of(group, code.target)
        self.left, self.right, *self.more = group.indexed[group.nodes[0]]
        self.sum_type = np.dtype(np.int32 if self.right.dtype == np.int8 else np.float32)
        self.across = ceil_div(self.problem.columns, blocking.columns)

    @staticmethod
    def of(code: Code, group: Group, blocking: Blocking) -> "Matrices":
        kind = {"Conv": _Convolution, "JoinedConv": _JoinedConvolution, "MatMul": _MatrixProduct}
        return kind[group.nodes[0].op_type](code, group, blocking)

    def locate(self, block: str) -> None:
        self.code.write(f"""
            place = {block} // {self.across}
            first_column = {block} % {self.across} * {self.blocking.columns}
        """)

    def number_rows(self, lanes: str) -> str:
        """Set `m`. Returns the test for being within the matrix."""
        self.code.write(f"m = {self.code.run_of('place', self.blocking.rows, lanes)}")
        return f"m < {self.code.number(self.problem.rows)}"

    def number_columns(self, lanes: str) -> str | None:
        """Set `n`. Returns the test for being within the matrix, if a tile can overhang it."""
        self.code.write(f"n = first_column + {lanes}")
        return self._within("n")

    def begin(self, tile: Tile) -> None:
        """Work out whatever does not change through the loop."""

    def left_tile(self, tile: Tile, lanes: str) -> tuple[str, str]:
        """The addresses and their mask, for step number `stage`."""
        within = self._number_depths(lanes)
        return self._left_addresses(tile, lanes), self._left_mask(tile, within)

    def right_tile(self, column_mask: str | None, lanes: str) -> tuple[str, str]:
        within = self._number_depths(lanes)
        return f"{self.code.pointer(self.right)} + ({self._right_offsets()})", all_of([column_mask, within])

    def prefetch_weights(self, lanes: str) -> None:
        """While the kernel before is still running, the blocks share out the work of bringing them into the cache."""
        code, right, threads = self.code, self.right, self.blocking.warps * 32
        if not code.target.overlaps or right.buffer.content is None:
            return
        if self.blocking.tiles(self.problem) * self.blocking.splits > 2 * code.target.processors:
            return
        lines, step = ceil_div(right.buffer.nbytes, _CACHE_LINE), _CACHE_LINE // right.dtype.itemsize
        code.write(f"""
            mine = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * {threads}
            for line in range(mine, {lines}, tl.num_programs(0) * tl.num_programs(1) * {threads}):
                prefetch({code.pointer(right)} + tl.minimum(line + {lanes}, {lines - 1}) * {step})
        """)

    def _left_addresses(self, tile: Tile, lanes: str) -> str:
        raise NotImplementedError

    def _left_mask(self, tile: Tile, within: str | None) -> str:
        return all_of([tile.row_mask, within])

    def _right_offsets(self) -> str:
        return f"n * {self.problem.depth} + k"

    def _number_depths(self, lanes: str) -> str | None:
        code, blocking, depth = self.code, self.blocking, self.problem.depth
        code.write(f"k = {code.run_of('tl.cast(stage, tl.int64)' if code.is_wide else 'stage', blocking.depth, lanes)}")
        return f"k < {depth}" if blocking.steps(self.problem) * blocking.splits * blocking.depth > depth else None

    def _within(self, column: str) -> str | None:
        return f"{column} < {self.problem.columns}" if self.problem.columns % self.blocking.columns else None


class _Convolution(Matrices):
    name = "conv"

    def number_rows(self, lanes: str) -> str:
        self.code.write(f"m = {self.code.run_of(f'place // {self.problem.count}', self.blocking.rows, lanes)}")
        return f"m < {self.code.number(self.problem.rows)}"

    def number_columns(self, lanes: str) -> str | None:
        if self.problem.count == 1:
            return super().number_columns(lanes)
        self.code.write(f"""
            column = first_column + {lanes}
            first_column += place % {self.problem.count} * {self.problem.columns}
            n = first_column + {lanes}
        """)
        return self._within("column")

    def begin(self, tile: Tile) -> None:
        groups, frame = self.problem.count, self.group.frame
        self._window = window = Window.of(self.group.nodes[0])
        self._origin = window_origin(self.code, tile, frame, window)
        if any(window.before):
            start = window_start(tile, frame, self.left, self._origin)
        else:  # often a plain multiple of `m`
            start = tile.offset(frame, np.multiply(self.left.strides, (1, 0, *window.strides)).tolist())
        first_channel = f" + place % {groups} * {self.right.shape[1] * self.left.strides[1]}" * (groups > 1)
        self.code.write(f"corner = {start} + m * 0{first_channel}")
        if self._has_bits:
            bits = [f"tl.where({tile.row_mask}, {_PAST_THE_END}, -1)", *self._padding_bits()]
            self.code.write(f"outside = {' | '.join(bits)}")

    @property
    def _has_bits(self) -> bool:
        """With a bit for each of a window's rows and columns, one instruction tests a load, where ten would."""
        return any(self._window.before + self._window.after) and sum(self._window.sizes) <= _WINDOW_BITS

    def _padding_bits(self) -> Iterator[str]:
        window = self._window
        for axis, (origin, length) in enumerate(zip(self._origin, self.left.shape[2:], strict=True)):
            for index in range(window.sizes[axis]):
                step, bit = index * window.dilations[axis], 1 << sum(window.sizes[:axis]) + index
                if step < window.before[axis]:
                    yield f"tl.where({origin} < {-step}, {bit}, 0)"
                if (window.sizes[axis] - 1) * window.dilations[axis] - step < window.after[axis]:
                    yield f"tl.where({origin} >= {length - step}, {bit}, 0)"

    def _left_addresses(self, tile: Tile, lanes: str) -> str:
        channels, depth = self.right.shape[1], self.blocking.depth
        if channels == self.problem.depth:
            self.code.write("tap = 0\nchannel = k")
        elif channels % depth == 0:  # a step lies within one tap, which spares a division for each element
            self.code.write(f"""
                tap = stage // {channels // depth}
                channel = stage % {channels // depth} * {depth} + {lanes}
            """)
        else:
            self.code.write(f"tap = k // {channels}\nchannel = k % {channels}")
        offset, self._inside = window_tap(self.code, self.left, self._window, self._origin, "tap")
        return f"{self.code.pointer(self.left)} + ({offset} + channel * {self.left.strides[1]}) + corner"

    def _left_mask(self, tile: Tile, within: str | None) -> str:
        if not self._has_bits:
            return all_of([tile.row_mask, *self._inside, within])
        sizes = self._window.sizes
        bits = " | ".join(
            f"({1 << sum(sizes[:axis])} << tap // {math.prod(sizes[axis + 1 :])} % {size})"
            for axis, size in enumerate(sizes)
        )
        return f"(outside & {f'tl.where({within}, {bits}, -1)' if within else f'({bits})'}) == 0"


class _JoinedConvolution(Matrices):
    """1x1, over the channels of two pictures."""

    name = "joined_conv"

    def _left_addresses(self, tile: Tile, lanes: str) -> str:
        channels, addresses = self.left.shape[1], []
        for view, skipped in ((self.left, 0), (self.more[0], channels)):
            pixel = tile.offset(self.group.frame, (view.strides[0], 0, *view.strides[2:]))
            addresses.append(f"{self.code.pointer(view)} + ({pixel} + m * 0 + (k - {skipped}))")
        test = (
            f"stage < {channels // self.blocking.depth}" if channels % self.blocking.depth == 0 else f"k < {channels}"
        )
        return f"tl.where({test}, {', '.join(addresses)})"


class _MatrixProduct(Matrices):
    name = "matmul"

    def number_rows(self, lanes: str) -> str:
        if self.problem.count == 1:
            return super().number_rows(lanes)
        down = ceil_div(self.problem.rows, self.blocking.rows)
        self.code.write(f"""
            batch = place // {down}
            row = place % {down} * {self.blocking.rows} + {lanes}
            m = batch * {self.problem.rows} + row
        """)
        return f"row < {self.problem.rows}"

    def begin(self, tile: Tile) -> None:
        frame = self.group.frame
        left = self.left.broadcast((*frame.shape[:-1], self.problem.depth))
        self.code.write(f"left_start = {tile.offset(frame, (*left.strides[:-1], 0))} + m * 0")

    def _left_addresses(self, tile: Tile, lanes: str) -> str:
        return f"{self.code.pointer(self.left)} + k * {self.left.strides[-1]} + left_start"

    def _right_offsets(self) -> str:
        right = self.right.broadcast((*self.group.frame.shape[:-2], *self.right.shape[-2:]))
        start = terms("batch", runs(zip(right.shape[:-2], right.strides, strict=False)))
        down, across = self.right.strides[-2:]
        return added([*start, f"k * {down}", f"n * {across}"])
