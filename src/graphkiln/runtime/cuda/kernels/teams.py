"""A product on Hopper, where warps have jobs: one team only loads, and the others take turns to multiply.

While one team multiplies, another finishes and stores its tile, and the loads for the next are in flight. Tiles pass
through a ring of slots in shared memory. Each slot has one barrier for being full and one for being empty.
"""

import functools
import math

from graphkiln.runtime.cuda.device.compiler import Teams
from graphkiln.runtime.cuda.fusion import Group, Kind
from graphkiln.runtime.cuda.kernels.code import ARGUMENTS, Code
from graphkiln.runtime.cuda.kernels.lineups import LOADING_WARPS, Lineup, lineups
from graphkiln.runtime.cuda.kernels.matrices import Matrices, problem_of
from graphkiln.runtime.cuda.kernels.strips import VECTOR_BYTES, Strips, across, down
from graphkiln.runtime.cuda.kernels.tactic import Call, Tactic, Target
from graphkiln.runtime.cuda.kernels.tiles import Tile
from graphkiln.runtime.cuda.kernels.types import language_type
from graphkiln.runtime.cuda.views import View

_FEWEST_OPERATIONS = 2**24
_EARLY_BYTES = 48 << 10


def team_tactics(group: Group, target: Target) -> list[Tactic]:
    if group.kind != Kind.PRODUCT or target.capability != 90 or target.is_interpreted:
        return []
    node, problem = group.nodes[0], problem_of(group, target)
    left, right, *others = group.indexed[node]
    summed = len(left.shape) - 1 if node.op_type == "MatMul" else 1
    if problem.count > 1 or problem.itemsize > 2 or problem.operations < _FEWEST_OPERATIONS:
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
    is_aligned = math.gcd(*steps) * view.dtype.itemsize % VECTOR_BYTES == 0
    return is_aligned and view.strides[axis] == 1 and view.dtype == weights.dtype


class _TeamProduct:
    def __init__(self, group: Group, target: Target, lineup: Lineup) -> None:
        self.group, self.lineup, self.code = group, lineup, Code(group, target)
        self.matrices = Matrices.of(self.code, group, lineup)
        self.steps = lineup.steps(self.matrices.problem)
        self.tiles = self.code.number(lineup.tiles(self.matrices.problem))
        self.rings = {"lefts": lineup.rows} | {f"rights{start}": width for start, width in lineup.pieces}
        self.strips = Strips(self.matrices, lineup)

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
        for name, nbytes in (("copied", VECTOR_BYTES), ("gathered", VECTOR_BYTES >> lineup.is_cached)):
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
            tile = Tile(f"[{lineup.rows}, {lineup.depth}]", matrices.number_rows(down(lineup.rows, "gathered")))
            matrices.begin(tile)
            with code.block(f"for stage in range({self.steps}):"):
                code.write(f"slot = position % {lineup.stages}")
                left = matrices.left_tile(tile, across(lineup.depth, "gathered"))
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
        for start, width in self.lineup.pieces:
            column = self.strips.column_of(self.code.let(down(width, "copied")))
            within = self.matrices.number_columns(f"({start} + {column})")
            right = self.matrices.right_tile(within, across(self.lineup.depth, "copied"))
            self._copy(f"rights{start}.index({slot})", *right)

    def _copy(self, place: str, addresses: str, mask: str) -> None:
        self.code.write(f"copy_to_shared({place}, {addresses}, {mask})")

    def _multiply(self) -> None:
        code, lineup = self.code, self.lineup
        self.strips.state_layout()
        if not lineup.keeps_weights:
            lanes = f"tl.arange(0, {32 * lineup.warps}, tl.BlockedLayout([1], [32], [{lineup.warps}], [0]))"
            self.matrices.prefetch_weights(lanes)
        if lineup.keeps_vectors:
            self.matrices.locate(code.program_id())
            self.strips.keep_vectors()
        code.wait_for_operands()
        code.write("turn = 0")
        first, stride = f"{code.program_id()} + team * tl.num_programs(0)", f"{lineup.teams} * tl.num_programs(0)"
        with code.block(f"for block in range({first}, {self.tiles}, {stride}):"):
            self.matrices.locate("block")
            self.strips.begin()
            self._sum()
            self.strips.finish()
            code.write("turn += 1")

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
