"""Choose the few ways to cut a matrix product into blocks that are worth timing."""

import itertools
from collections import Counter
from dataclasses import dataclass

from graphkiln.runtime.cuda.kernels.tactic import COUNTERS, Target, ceil_div, power_of_two

_SHORTLIST = 10
_SIDES = (16, 32, 64, 128, 256)
# Rows, columns, warps, stages and resident blocks. These overlap one tile's stores with the next one's loads.
_FOR_MANY_TILES = [
    (128, 128, 4, 3, 0),
    (128, 64, 4, 3, 0),
    (64, 128, 4, 3, 0),
    (128, 256, 8, 3, 1),
    (128, 128, 4, 2, 2),
    (128, 64, 4, 3, 2),
]

# Rough costs on one multiprocessor, in cycles. They need only rank: timing decides.
_BYTES_PER_CYCLE = 48
_CYCLES_PER_STEP = 60
_CYCLES_TO_JOIN_SPLITS = 2400


@dataclass(frozen=True)
class Problem:
    """`count` independent products, each of [rows, depth] by [depth, columns]."""

    count: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    uses_tensor_cores: bool

    @property
    def operations(self) -> int:
        return 2 * self.count * self.rows * self.columns * self.depth


@dataclass(frozen=True)
class Blocking:
    rows: int
    columns: int
    depth: int
    splits: int
    """How many blocks share the sum for one tile."""
    warps: int
    stages: int
    resident: int = 0
    """If not zero, that many blocks stay on each multiprocessor and share out the tiles."""

    def __str__(self) -> str:
        split = f" split {self.splits} ways" if self.splits > 1 else ""
        return (
            f"{self.rows}x{self.columns}x{self.depth}{split}, {self.warps} warps, {self.stages} stages"
            + f", resident {self.resident}" * bool(self.resident)
        )

    def tiles(self, problem: Problem) -> int:
        return problem.count * ceil_div(problem.rows, self.rows) * ceil_div(problem.columns, self.columns)

    def scratch(self, problem: Problem) -> int:
        """The bytes for the partial sums."""
        return self.tiles(problem) * self.splits * self.rows * self.columns * 4 if self.splits > 1 else 0

    def steps(self, problem: Problem) -> int:
        return ceil_div(problem.depth, self.depth * self.splits)


def shortlist(problem: Problem, target: Target, *, has_rivals: bool) -> list[Blocking]:
    """Kernels in teams are the rivals, and they win wherever there are many tiles."""
    ranked = sorted(_feasible(problem, target), key=lambda blocking: _cycles(problem, blocking, target))
    seen: Counter[object] = Counter()
    chosen = []
    for blocking in ranked:
        kinds = {(blocking.rows, blocking.columns, blocking.splits > 1): 2, blocking.splits > 1: _SHORTLIST * 2 // 3}
        if all(seen[kind] < most or kind is False for kind, most in kinds.items()):
            seen.update(kinds.keys())
            chosen.append(blocking)
    is_tiny = problem.operations < 2**20
    chosen = chosen[: 2 if is_tiny else _SHORTLIST if problem.uses_tensor_cores else _SHORTLIST // 3]
    if has_rivals:
        return chosen[: 2 if chosen[0].tiles(problem) > 2 * target.processors else _SHORTLIST * 2 // 3]
    if problem.uses_tensor_cores and chosen[0].tiles(problem) > 2 * target.processors and not target.is_interpreted:
        chosen = list(dict.fromkeys(chosen[:6] + _for_many_tiles(problem, target)))
    return chosen


def _for_many_tiles(problem: Problem, target: Target) -> list[Blocking]:
    depth = min(128 // problem.itemsize, max(power_of_two(problem.depth), 64 // problem.itemsize))
    found = []
    for rows, columns, warps, stages, resident in _FOR_MANY_TILES:
        columns = min(columns, max(power_of_two(problem.columns), 16))
        stages = stages if resident else min(stages, ceil_div(problem.depth, depth) + 1)
        found.append(Blocking(rows, columns, depth, 1, warps, stages, resident))
    return found


def _feasible(problem: Problem, target: Target) -> list[Blocking]:
    def sides(size: int, choices: tuple[int, ...]) -> list[int]:
        return [side for side in choices if side <= max(power_of_two(size), choices[0])]

    largest_tile = 128 * 256 if problem.uses_tensor_cores else 64 * 64
    depths = tuple(side // problem.itemsize for side in (64, 128, 256)) if problem.uses_tensor_cores else (16, 32)
    found = []
    for rows, columns, depth, splits in itertools.product(
        sides(problem.rows, _SIDES), sides(problem.columns, _SIDES), sides(problem.depth, depths), (1, 2, 3, 4, 6, 8)
    ):
        warps = 8 if rows * columns > 128 * 128 else 4
        draft = Blocking(rows, columns, depth, splits, warps, 1)
        tiles, steps = draft.tiles(problem), draft.steps(problem)
        if splits > 1 and not (
            tiles * splits <= 2 * target.processors
            and (splits - 1) * steps * depth < problem.depth
            and tiles * 4 <= COUNTERS.nbytes
        ):
            continue
        # Half of a multiprocessor's memory leaves room for a second block, be it of this kernel or of the next.
        budget = target.shared_memory * 9 // 10 if warps == 8 else target.shared_memory // 2
        fitting = budget // ((rows + columns) * depth * problem.itemsize)
        most = 6 if tiles * splits <= 2 * target.processors else 4
        if rows * columns <= largest_tile and fitting >= min(3, steps):
            found.append(Blocking(rows, columns, depth, splits, warps, min(fitting, most, steps + 1)))
    return found


def _cycles(problem: Problem, blocking: Blocking, target: Target) -> float:
    area = blocking.rows * blocking.columns
    products_per_cycle = (4096 if blocking.rows >= 64 else 1024) / problem.itemsize if problem.uses_tensor_cores else 64
    loading = (blocking.rows + blocking.columns) * blocking.depth * problem.itemsize / _BYTES_PER_CYCLE
    step = max(loading, area * blocking.depth / products_per_cycle) + _CYCLES_PER_STEP
    waves = ceil_div(blocking.tiles(problem) * blocking.splits, target.processors)
    joining = _CYCLES_TO_JOIN_SPLITS + area * 4 * blocking.splits / _BYTES_PER_CYCLE if blocking.splits > 1 else 0
    return waves * (blocking.steps(problem) * step + area / 8 + 200) + joining
