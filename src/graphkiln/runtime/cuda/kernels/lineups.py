"""Choose the few ways to share a matrix product among teams of warps that are worth timing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from graphkiln.runtime.cuda.kernels.blocking import Blocking, Problem
from graphkiln.runtime.cuda.kernels.tactic import Target, ceil_div

LOADING_WARPS = 4

_REGISTERS = 1 << 16  # of a multiprocessor
_WORKING_REGISTERS = 44  # of a thread that multiplies, beside its sums
_BARRIER_BYTES = 2048
_MOST_STAGES = 8
_CACHE_BYTES = 64 << 10  # left out of shared memory by a kernel that reads through the cache

_WIDTHS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 256)
# Rows, the most columns and warps, for a team that works alone.
_ALONE = [(rows, most, 4) for rows in (64, 128) for most in (16, 32, 48, 64, 96, 128) if rows * most <= 64 * 128]
_ALONE += [(128, 96, 8), (128, 128, 8), (128, 192, 8), (128, 256, 8), (256, 64, 8), (256, 128, 8)]
# Rows, the most columns and teams, for teams of four warps that take turns.
_IN_TURNS = [(128, 128, 2), (64, 256, 2), (256, 64, 2), (64, 128, 3), (128, 64, 3), (64, 64, 4)]
# Rows, the most columns, warps and teams that leave the registers for keeping vectors.
_WITH_VECTORS = [(128, 64, 4, 3), (64, 128, 4, 2), (64, 64, 4, 4)]
_DEEPEST_SHALLOW = 512

# Rough costs on one multiprocessor. They need only rank: timing decides.
_BYTES_PER_CYCLE = 50
_PRODUCT_BYTES_PER_CYCLE = 4096


@dataclass(frozen=True)
class Lineup(Blocking):
    """`warps` is for each team that multiplies, and `resident` is how many blocks fit a multiprocessor."""

    teams: int = 1
    keeps_weights: bool = False
    """Whether a block's weights stay in shared memory from tile to tile."""
    keeps_vectors: bool = False
    """Whether its columns' scales and biases stay in registers too. In 8 bits, they outweigh a shallow tile."""
    is_cached: bool = False
    """Whether the left matrix is read through the first cache, which spares loads where windows overlap."""

    def __str__(self) -> str:
        options = (
            ", weights kept" * self.keeps_weights + " with vectors" * self.keeps_vectors + ", cached" * self.is_cached
        )
        return f"{super().__str__()}, teams {self.teams}{options}"

    @property
    def pieces(self) -> list[tuple[int, int]]:
        """The first column and the width of each. The language has only tiles whose sides are powers of two."""
        widths = [1 << bit for bit in reversed(range(self.columns.bit_length())) if self.columns >> bit & 1]
        return [(sum(widths[:index]), width) for index, width in enumerate(widths)]

    @property
    def all_warps(self) -> int:
        return self.teams * self.warps + LOADING_WARPS

    @property
    def launch_registers(self) -> int:
        """A lone small team leaves half of them to another block, be it of this kernel or of the next."""
        return _REGISTERS // (32 * self.all_warps * (2 if self.all_warps == 8 else 1)) // 8 * 8

    @property
    def team_registers(self) -> int:
        for_loading = (56 if self.keeps_vectors else 88 if self.all_warps < 20 else 64) * LOADING_WARPS
        return (self.launch_registers * self.all_warps - for_loading) // (self.teams * self.warps) // 8 * 8

    @property
    def loading_registers(self) -> int:
        for_teams = self.team_registers * self.teams * self.warps
        return (self.launch_registers * self.all_warps - for_teams) // LOADING_WARPS // 8 * 8

    @property
    def spare_registers(self) -> int:
        """Of each thread that multiplies, for holding what its tail will need."""
        return self.team_registers - _WORKING_REGISTERS - self.rows * self.columns // (32 * self.warps)

    def blocks(self, problem: Problem, target: Target) -> int:
        across = ceil_div(problem.columns, self.columns) if self.keeps_weights else 1
        return min(self.tiles(problem), self.resident * target.processors // across * across)


def lineups(problem: Problem, target: Target, *, rereads: bool) -> list[Lineup]:
    """`rereads` tells that neighbouring rows of the left matrix have elements in common."""

    def drafts(rows: int, most: int, warps: int, teams: int) -> Iterator[Lineup]:
        columns = min((w for w in _WIDTHS if w <= most), key=lambda w: ceil_div(problem.columns, w) * (w + 32))
        depth = (128 if problem.depth * problem.itemsize > 64 else 64) // problem.itemsize
        draft = Lineup(rows, columns, depth, 1, warps, 0, 1, teams)
        if draft.tiles(problem) > (teams - 1) * target.processors:
            yield from _fitted(draft, problem, target, may_keep=draft.tiles(problem) > target.processors)

    def best(count: int, found: Iterator[Lineup]) -> list[Lineup]:
        return sorted(dict.fromkeys(found), key=lambda each: _cycles(problem, each, target))[:count]

    in_turns = best(3, (each for rows, most, teams in _IN_TURNS for each in drafts(rows, most, 4, teams)))
    alone = best(2, (each for form in _ALONE for each in drafts(*form, 1)))
    small = best(2, (each for rows, most, warps in _ALONE if warps == 4 for each in drafts(rows, most, 4, 1)))
    paired = (replace(each, resident=2) for each in small if each.tiles(problem) < 8 * target.processors)
    chosen = in_turns + alone + [each for draft in paired for each in _fitted(draft, problem, target, may_keep=True)]
    if problem.itemsize == 1 and problem.depth <= _DEEPEST_SHALLOW:
        kept = (each for form in _WITH_VECTORS for each in drafts(*form) if each.keeps_weights)
        chosen += [replace(each, keeps_vectors=True) for each in kept]
    if rereads:
        cached = (replace(each, is_cached=True) for each in chosen if each.rows <= 128 and each.resident == 1)
        fitted = (each for draft in cached for each in _fitted(draft, problem, target, may_keep=True))
        chosen += [each for each in fitted if each.keeps_weights][:2]
    return chosen


def _fitted(draft: Lineup, problem: Problem, target: Target, may_keep: bool) -> Iterator[Lineup]:
    """With as many stages as fit and are of use, if that is enough."""
    room = target.shared_memory // draft.resident - _BARRIER_BYTES - _CACHE_BYTES * draft.is_cached
    lines, steps = room // (draft.depth * problem.itemsize), draft.steps(problem)
    for keeps in (True, False) if may_keep and problem.columns <= draft.columns * target.processors else (False,):
        fitting = (lines - steps * draft.columns) // draft.rows if keeps else lines // (draft.rows + draft.columns)
        draft = replace(draft, keeps_weights=keeps)
        needed = max(steps * ceil_div(draft.tiles(problem), draft.blocks(problem, target)), 2)
        if fitting >= min(needed, 4):
            yield replace(draft, stages=min(fitting, needed, _MOST_STAGES))
            return


def _cycles(problem: Problem, lineup: Lineup, target: Target) -> float:
    area, nbytes = lineup.rows * lineup.columns, lineup.steps(problem) * lineup.depth * problem.itemsize
    rounds = ceil_div(lineup.tiles(problem), lineup.blocks(problem, target))
    lines = rounds * lineup.rows + (1 if lineup.keeps_weights else rounds) * lineup.columns
    summing = max(lines * nbytes / _BYTES_PER_CYCLE, rounds * area * nbytes / _PRODUCT_BYTES_PER_CYCLE)
    tail = area / lineup.warps / 2 + 200
    return summing + tail * max(rounds / lineup.teams**2, 1)
