"""A product on Hopper, where warps have jobs: one team only loads, and the others take turns to multiply.

While one team multiplies, another finishes and stores its tile, and the loads for the next are in flight. Tiles pass
through a ring of slots in shared memory. Each slot has one barrier for being full and one for being empty.
"""

import functools
import math
from collections.abc import Callable

from graphkiln.runtime.cuda.device.compiler import Teams
from graphkiln.runtime.cuda.fusion import Group
from graphkiln.runtime.cuda.kernels.code import ARGUMENTS, Code
from graphkiln.runtime.cuda.kernels.lineups import LOADING_WARPS, Lineup, lineups
from graphkiln.runtime.cuda.kernels.matrices import Matrices, problem_of
from graphkiln.runtime.cuda.kernels.tactic import Call, Tactic, Target
from graphkiln.runtime.cuda.kernels.tail import Tail, is_constant_vector
from graphkiln.runtime.cuda.kernels.tiles import Tile
from graphkiln.runtime.cuda.kernels.types import language_type
from graphkiln.runtime.cuda.views import View

_VECTOR_BYTES = 16
_FEWEST_OPERATIONS = 2**24
_EARLY_BYTES = 48 << 10


def team_tactics(group: Group, target: Target) -> list[Tactic]:
    node, problem = group.nodes[0], problem_of(group, target)
    left, right, *others = group.indexed[node]
    summed = len(left.shape) - 1 if node.op_type == "MatMul" else 1
    if target.capability != 90 or target.is_interpreted or problem.count > 1 or problem.itemsize > 2:
        return []
    if problem.operations < _FEWEST_OPERATIONS:
        return []
    if right.buffer.content is None or not all(_has_vectors(view, summed, right) for view in (left, *others)):
        return []

    def calls(lineup: Lineup) -> list[Call]:
        return _TeamProduct(group, target, lineup).write()

    rereads = node.op_type == "Conv" and math.prod(right.shape[2:]) > 1 and right.shape[1] * problem.itemsize <= 128
    return [Tactic(str(each), functools.partial(calls, each)) for each in lineups(problem, target, rereads=rereads)]


def _has_vectors(view: View, axis: int, weights: View) -> bool:
    """Whether it can be copied as it is, in whole aligned vectors along `axis`."""
    steps = (view.offset, view.shape[axis], *(view.strides[each] for each in view.order if each != axis))
    is_aligned = math.gcd(*steps) * view.dtype.itemsize % _VECTOR_BYTES == 0
    return is_aligned and view.strides[axis] == 1 and view.dtype == weights.dtype


class _TeamProduct:
    def __init__(self, group: Group, target: Target, lineup: Lineup) -> None:
        self.group, self.lineup, self.code = group, lineup, Code(group, target)
        self.matrices = Matrices.of(self.code, group, lineup)
        self.steps = lineup.steps(self.matrices.problem)
        self.tiles = self.code.number(lineup.tiles(self.matrices.problem))
        self.rings = {"lefts": lineup.rows} | {f"rights{start}": width for start, width in lineup.pieces}
        sizes = {view.dtype.itemsize for _, view in group.stores}
        self.run = min(_VECTOR_BYTES // sizes.pop() if len(sizes) == 1 else 8, lineup.pieces[-1][1] // 4)
        """How many columns in a row a thread ends with."""
        self.strip = 4 * self.run
        """The tail takes this many columns at a time, and so needs few registers."""

    def write(self) -> list[Call]:
        code, lineup, problem = self.code, self.lineup, self.matrices.problem
        shared = f"{', '.join(self.rings)}, full, empty, turns"
        with code.function("load", shared):
            self._load()
        with code.function("multiply", f"{shared}, team"):
            self._multiply()
        layout = f"tl.NVMMASharedLayout({lineup.depth * problem.itemsize}, {8 * problem.itemsize}, 2)"
        for name, height in self.rings.items():
            shape = [self.steps if lineup.keeps_weights and name != "lefts" else lineup.stages, height, lineup.depth]
            code.write(
                f"{name} = tl.allocate_shared_memory({language_type(self.matrices.right.dtype)}, {shape}, {layout})"
            )
        barriers = ("full", lineup.stages, 32 * LOADING_WARPS), ("empty", lineup.stages, 1), ("turns", lineup.teams, 1)
        for name, count, arrivals in barriers:
            code.write(f"""
                {name} = tl.allocate_shared_memory(tl.int64, [{count}, 1], hopper.mbarrier.MBarrierLayout())
                for slot in tl.static_range({count}):
                    hopper.mbarrier.init({name}.index(slot), {arrivals})
            """)
        jobs = [f"(multiply, ({ARGUMENTS}, {shared}, {team}))" for team in range(lineup.teams)]
        warps = [lineup.warps] * (lineup.teams - 1) + [LOADING_WARPS]
        registers = [lineup.team_registers] * (lineup.teams - 1) + [lineup.loading_registers]
        code.write(f"tl.warp_specialize([{', '.join(jobs)}, (load, ({ARGUMENTS}, {shared}))], {warps}, {registers})")
        grid, teams = (lineup.blocks(problem, code.target), 1), Teams(lineup.warps, lineup.launch_registers)
        return [code.launch(self.matrices.name, grid, lineup.all_warps, teams=teams)]

    def _load(self) -> None:
        code, lineup, matrices = self.code, self.lineup, self.matrices
        # The language sends a copy through the first cache only if it is less than a whole vector.
        for name, nbytes in (("copied", _VECTOR_BYTES), ("gathered", _VECTOR_BYTES >> lineup.is_cached)):
            vector = nbytes // matrices.problem.itemsize
            threads = [32 * vector // lineup.depth, lineup.depth // vector]
            code.write(
                f"{name}: tl.constexpr = tl.BlockedLayout([1, {vector}], {threads}, [{LOADING_WARPS}, 1], [1, 0])"
            )
        # Some weights are loaded while the kernel before is ending. All are, if they stay for the block's other tiles.
        worth_waiting = _EARLY_BYTES // (lineup.columns * lineup.depth * matrices.problem.itemsize)
        early = self.steps if lineup.keeps_weights else min(self.steps, lineup.stages, worth_waiting)
        matrices.locate(code.program_id())
        with code.block(f"for stage in range({early}):"):
            self._copy_weights("stage")
        code.wait_for_operands()
        code.write("position = 0")
        with code.block(f"for block in range({code.program_id()}, {self.tiles}, tl.num_programs(0)):"):
            matrices.locate("block")
            tile = Tile(f"[{lineup.rows}, {lineup.depth}]", matrices.number_rows(_down(lineup.rows, "gathered")))
            matrices.begin(tile)
            with code.block(f"for stage in range({self.steps}):"):
                code.write(f"slot = position % {lineup.stages}")
                left = matrices.left_tile(tile, _across(lineup.depth, "gathered"))
                code.write(f"hopper.mbarrier.wait(empty.index(slot), (position // {lineup.stages} + 1) & 1)")
                self._copy("lefts.index(slot)", *left)
                if not lineup.keeps_weights:
                    with code.block(f"if position >= {early}:"):
                        self._copy_weights("slot")
                code.write("""
                    hopper.async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
                    position += 1
                """)
        code.let_next_start()
        code.write("hopper.async_copy.commit_group()\nhopper.async_copy.wait_group(0)")

    def _copy_weights(self, slot: str) -> None:
        """Tensor cores leave each thread with pairs of columns. In this order, its pairs make whole vectors."""
        for start, width in self.lineup.pieces:
            strip, j = self.strip, self.code.let(_down(width, "copied"))
            column = f"{j} // {strip} * {strip} + {j} // 2 % 4 * {self.run} + {j} % {strip} // 8 * 2 + {j} % 2"
            within = self.matrices.number_columns(f"({start} + {column})")
            right = self.matrices.right_tile(within, _across(self.lineup.depth, "copied"))
            self._copy(f"rights{start}.index({slot})", *right)

    def _copy(self, place: str, addresses: str, mask: str) -> None:
        self.code.write(f"copy_to_shared({place}, {addresses}, {mask})")

    def _multiply(self) -> None:
        code, lineup = self.code, self.lineup
        code.write(f"stored: tl.constexpr = {self._stored_layout()}")
        if not lineup.keeps_weights:
            lanes = f"tl.arange(0, {32 * lineup.warps}, tl.BlockedLayout([1], [32], [{lineup.warps}], [0]))"
            self.matrices.prefetch_weights(lanes)
        code.wait_for_operands()
        code.write("turn = 0")
        first, stride = f"{code.program_id()} + team * tl.num_programs(0)", f"{lineup.teams} * tl.num_programs(0)"
        with code.block(f"for block in range({first}, {self.tiles}, {stride}):"):
            self.matrices.locate("block")
            self._one_tile()
            code.write("turn += 1")

    def _one_tile(self) -> None:
        """What the tail reads is loaded as far ahead as the registers allow."""
        lineup, starts = self.lineup, range(0, self.lineup.columns, self.strip)
        row_mask = self.matrices.number_rows(_down(lineup.rows, "stored"))

        def turn_to(start: int) -> Tile:
            column_mask = self.matrices.number_columns(f"({start} + {_across(self.strip, 'stored')})")
            return Tile(f"[{lineup.rows}, {self.strip}]", row_mask, column_mask)

        def preload(first: int, count: int, wanted: Callable[[View], bool]) -> None:
            for start in starts[first : first + count]:
                turn_to(start)
                tails[start].preload(wanted)

        tails = {start: Tail(self.code, self.group, turn_to(start)) for start in starts}
        leads = self._leads()
        for wanted, lead in leads.items():
            preload(0, lead, wanted)
        self._sum()
        totals = [each for start, width in lineup.pieces for each in self._strips(f"total{start}", width)]
        for index, (start, total) in enumerate(zip(starts, totals, strict=True)):
            turn_to(start)
            bounds = f"first_column + {start}", f"first_column + {start + self.strip}"
            tails[start].finish(f"{total}.to(tl.float32)", bounds)
            for wanted, lead in leads.items():
                preload(index + lead, min(lead, 1), wanted)

    def _leads(self) -> dict[Callable[[View], bool], int]:
        """By how many strips the loads of residuals come early, and those of vectors such as a bias."""
        lineup, leads = self.lineup, {}
        spare, strips = lineup.spare_registers, lineup.columns // self.strip
        for wanted, rows in (
            (lambda view: len(view.order) > 1, lineup.rows // 8 // lineup.warps),
            (is_constant_vector, 1),
        ):
            cost = max(
                sum(view.dtype.itemsize for view in self.group.loads.values() if wanted(view)) * rows * self.run // 4, 1
            )
            leads[wanted] = min(max(spare // cost, 0), strips)
            spare -= leads[wanted] * cost
        return leads

    def _strips(self, total: str, width: int) -> list[str]:
        """This only names a thread's registers anew, and moves nothing."""
        rows, let = self.lineup.rows, self.code.let
        if width > self.strip:
            halves = let(f"{total}.reshape({rows}, 2, {width // 2}).permute(0, 2, 1).split()")
            return [each for half in range(2) for each in self._strips(f"{halves}[{half}]", width // 2)]
        runs = f"{total}.reshape({rows}, {self.run // 2}, 4, 2).permute(0, 2, 1, 3).reshape({rows}, {width})"
        return [let(f"tl.convert_layout({runs}, stored, True)")]

    def _sum(self) -> None:
        code, lineup, stages = self.code, self.lineup, self.lineup.stages
        totals = "".join(f"total{start}, " for start, _ in lineup.pieces)

        def wait(pending: int) -> None:
            code.write(f"{totals[:-2]} = hopper.warpgroup_mma_wait({pending}, ({totals}))\ntl.debug_barrier()")

        for start, width in lineup.pieces:
            instruction = [16, min(width, 128 * self.matrices.problem.itemsize), 32 // self.matrices.problem.itemsize]
            layout = f"tl.NVMMADistributedLayout([3, 0], [{lineup.warps}, 1], {instruction})"
            code.write(f"total{start} = tl.full({[lineup.rows, width]}, 0, tl.{self.matrices.sum_type.name}, {layout})")
        code.write(f"position = (turn * {lineup.teams} + team) * {self.steps}")
        if lineup.teams > 1:  # a barrier tells only odd rounds from even ones, so no team may look far ahead
            code.write("hopper.mbarrier.wait(turns.index(team), (turn + (team == 0)) & 1)")
        with code.block(f"for stage in range({self.steps}):"):
            code.write(f"""
                slot = position % {stages}
                hopper.mbarrier.wait(full.index(slot), position // {stages} & 1)
            """)
            for start, _ in lineup.pieces:
                right = f"rights{start}.index({'stage' if lineup.keeps_weights else 'slot'}).permute((1, 0))"
                operands = f"lefts.index(slot), {right}, total{start}"
                code.write(f"total{start} = hopper.warpgroup_mma({operands}, use_acc=stage > 0, is_async=True)")
            wait(len(lineup.pieces))
            code.write(f"""
                hopper.mbarrier.arrive(empty.index((position + {stages - 1}) % {stages}), pred=stage > 0)
                position += 1
            """)
        if lineup.teams > 1:
            code.write(f"hopper.mbarrier.arrive(turns.index((team + 1) % {lineup.teams}))")
        wait(0)
        code.write(f"hopper.mbarrier.arrive(empty.index((position - 1) % {stages}))")

    def _stored_layout(self) -> str:
        """What each bit of a register's, a lane's and a warp's number adds to the row and the column."""

        def doublings(low: int, high: int) -> list[int]:
            return [low << shift for shift in range((high // low).bit_length() - 1)]

        run, rows, reach = self.run, self.lineup.rows, 16 * self.lineup.warps
        registers = [[0, each] for each in doublings(1, run)] + [[each, 0] for each in (8, *doublings(reach, rows))]
        lanes, warps = [[0, run], [0, 2 * run], [1, 0], [2, 0], [4, 0]], [[each, 0] for each in doublings(16, reach)]
        return f"tl.DistributedLinearLayout({registers}, {lanes}, {warps}, [], {[rows, self.strip]})"


def _down(count: int, layout: str) -> str:
    return f"tl.arange(0, {count}, tl.SliceLayout(1, {layout}))[:, None]"


def _across(count: int, layout: str) -> str:
    return f"tl.arange(0, {count}, tl.SliceLayout(0, {layout}))[None, :]"
