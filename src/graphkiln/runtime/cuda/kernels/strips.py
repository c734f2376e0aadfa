"""The tail of a kernel in teams. It takes a tile strip by strip, straight from the registers that hold its sums.

Tensor cores leave each thread with pairs of columns that lie apart. The weights are loaded in such an order that a
thread's pairs stand for neighbouring columns. It then stores whole vectors, with no trip through shared memory.
"""

from collections.abc import Callable

from graphkiln.runtime.cuda.kernels.lineups import Lineup
from graphkiln.runtime.cuda.kernels.matrices import Matrices
from graphkiln.runtime.cuda.kernels.tail import Tail, is_constant_vector
from graphkiln.runtime.cuda.kernels.tiles import Tile
from graphkiln.runtime.cuda.views import View

VECTOR_BYTES = 16

_Wanted = Callable[[View], bool]


class Strips:
    def __init__(self, matrices: Matrices, lineup: Lineup) -> None:
        self._code, self._group, self._matrices, self._lineup = matrices.code, matrices.group, matrices, lineup
        sizes = {view.dtype.itemsize for _, view in self._group.stores}
        self._run = min(VECTOR_BYTES // sizes.pop() if len(sizes) == 1 else 8, lineup.pieces[-1][1] // 4)
        """How many columns in a row a thread ends with."""
        self._width = 4 * self._run
        self._starts = range(0, lineup.columns, self._width)
        self._tails: list[Tail] = []
        self._leads = self._affordable_leads()

    def column_of(self, place: str) -> str:
        """The column whose weights are put in that `place`."""
        width = self._width
        return (
            f"{place} // {width} * {width} + {place} // 2 % 4 * {self._run} + {place} % {width} // 8 * 2 + {place} % 2"
        )

    def state_layout(self) -> None:
        """What each bit of a register's, a lane's and a warp's number adds to the row and the column."""

        def doublings(low: int, high: int) -> list[int]:
            return [low << shift for shift in range((high // low).bit_length() - 1)]

        run, rows, reach = self._run, self._lineup.rows, 16 * self._lineup.warps
        registers = [[0, each] for each in doublings(1, run)] + [[each, 0] for each in (8, *doublings(reach, rows))]
        lanes, warps = [[0, run], [0, 2 * run], [1, 0], [2, 0], [4, 0]], [[each, 0] for each in doublings(16, reach)]
        layout = f"tl.DistributedLinearLayout({registers}, {lanes}, {warps}, [], {[rows, self._width]})"
        self._code.write(f"stored: tl.constexpr = {layout}")

    def keep_vectors(self) -> None:
        """Once, for all of a block's tiles."""
        self._number()
        for index, tail in enumerate(self._tails):
            self._turn_to(index)
            tail.preload(is_constant_vector, by_row=False)

    def begin(self) -> None:
        """Before a tile's sums. What the tail reads is loaded as far ahead as the registers allow."""
        self._number()
        for wanted, lead in self._leads.items():
            for index in range(lead):
                self._preload(index, wanted)

    def finish(self) -> None:
        totals = [each for start, width in self._lineup.pieces for each in self._split(f"total{start}", width)]
        for index, (start, total) in enumerate(zip(self._starts, totals, strict=True)):
            self._turn_to(index)
            bounds = f"first_column + {start}", f"first_column + {start + self._width}"
            self._tails[index].finish(f"{total}.to(tl.float32)", bounds)
            for wanted, lead in self._leads.items():
                if lead and index + lead < len(totals):
                    self._preload(index + lead, wanted)

    def _number(self) -> None:
        self._row_mask = self._matrices.number_rows(down(self._lineup.rows, "stored"))
        if not self._tails:
            self._tails = [Tail(self._code, self._group, self._turn_to(index)) for index in range(len(self._starts))]

    def _turn_to(self, index: int) -> Tile:
        column_mask = self._matrices.number_columns(f"({self._starts[index]} + {across(self._width, 'stored')})")
        return Tile(f"[{self._lineup.rows}, {self._width}]", self._row_mask, column_mask)

    def _preload(self, index: int, wanted: _Wanted) -> None:
        self._turn_to(index)
        self._tails[index].preload(wanted)

    def _affordable_leads(self) -> dict[_Wanted, int]:
        """By how many strips the loads of residuals come early, and those of vectors such as a bias."""
        lineup, leads, spare = self._lineup, dict[_Wanted, int](), self._lineup.spare_registers
        for wanted, rows in ((_is_matrix, lineup.rows // 8 // lineup.warps), (is_constant_vector, 1)):
            nbytes = sum(view.dtype.itemsize for view in self._group.loads.values() if wanted(view))
            registers = max(nbytes * rows * self._run // 4, 1)
            leads[wanted] = min(max(spare // registers, 0), len(self._starts))
            spare -= leads[wanted] * registers
        return leads

    def _split(self, total: str, width: int) -> list[str]:
        """This only names a thread's registers anew, and moves nothing."""
        rows, let = self._lineup.rows, self._code.let
        if width > self._width:
            halves = let(f"{total}.reshape({rows}, 2, {width // 2}).permute(0, 2, 1).split()")
            return [each for half in range(2) for each in self._split(f"{halves}[{half}]", width // 2)]
        runs = f"{total}.reshape({rows}, {self._run // 2}, 4, 2).permute(0, 2, 1, 3).reshape({rows}, {width})"
        return [let(f"tl.convert_layout({runs}, stored, True)")]


def down(count: int, layout: str) -> str:
    return f"tl.arange(0, {count}, tl.SliceLayout(1, {layout}))[:, None]"


def across(count: int, layout: str) -> str:
    return f"tl.arange(0, {count}, tl.SliceLayout(0, {layout}))[None, :]"


def _is_matrix(view: View) -> bool:
    return len(view.order) > 1
