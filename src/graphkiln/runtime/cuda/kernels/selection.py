"""Kernels that pick the best of a row, in order: top-k, and non-maximum suppression.

A block has one row. It goes through the row from the best down, a few dozen candidates at a time, and stops when it
has enough or none are left. So nothing is sorted that is not needed, and no candidate is out of reach.

A candidate's key holds its score above its index. Keys are positive and no two are equal, and 0 stands for none.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from graphkiln.ir.values import attributes
from graphkiln.runtime.cuda.fusion import Group
from graphkiln.runtime.cuda.kernels.code import Code
from graphkiln.runtime.cuda.kernels.tactic import SCRATCH, Call, Launch, Tactic, Target, ceil_div, power_of_two
from graphkiln.runtime.cuda.kernels.tiles import added, runs, terms
from graphkiln.runtime.cuda.kernels.types import is_floating, literal, widened
from graphkiln.runtime.cuda.views import View, dense_strides

MOST_LANES = 2048
MOST_AT_A_TIME = 64
_MOST_WARPS = 8
_STEPS_AMONG_OTHERS = 2  # the best of each class are enough to tell when to stop
_LONGEST_UNROLLED = 8  # steps through a row, whose loads are then in flight together

_FLOAT, _INDEX = np.dtype(np.float32), np.dtype(np.int64)


def selection_tactics(group: Group, target: Target) -> list[Tactic]:
    """Only one: its time depends on the data, of which the tuner has none."""
    [node] = group.nodes
    scores, attrs = group.indexed[node][0], attributes(node)
    keys = View(SCRATCH, _INDEX, (group.frame.height, MOST_AT_A_TIME), (MOST_AT_A_TIME, 1))
    if node.op_type == "Best":
        return [Tactic("the best first", functools.partial(_best_calls, group, target, keys), _end_of(keys))]
    shape = *scores.shape[:2], attrs["most"] | 1  # odd, so that the best of each class fall into different lanes
    places = View(SCRATCH, _INDEX, shape, dense_strides(shape), _end_of(keys) // _INDEX.itemsize)
    kept = View(SCRATCH, _FLOAT, shape, dense_strides(shape), _end_of(places) // _FLOAT.itemsize)

    def calls() -> list[Call]:
        steps = (step(group, target, keys, places, kept) for step in (_each_class, _merge_classes))
        return [_clear(group, target, kept), *steps]

    return [Tactic("each class, then the best of all", calls, _end_of(kept))]


def _best_calls(group: Group, target: Target, keys: View) -> list[Call]:
    [node] = group.nodes
    [x], attrs = group.indexed[node], attributes(node)
    row = _Row(Code(group, target), x, keys, attrs["total"])
    with row.candidates(largest=attrs["largest"]):
        for value, view in group.stores:
            row.keep(view, "index" if value.index() else "tl.load(scores + index, alive)")
    return [row.launch("best")]


def _clear(group: Group, target: Target, kept: View) -> Launch:
    code, size = Code(group, target), math.prod(kept.shape)
    code.write(f"i = {code.run_of(code.program_id(), MOST_LANES)}")
    code.wait_for_operands()
    code.let_next_start()
    blanks = literal(-math.inf, _FLOAT, f"[{MOST_LANES}]")
    code.write(f"tl.store({code.pointer(kept)} + i, {blanks}, i < {code.number(size)})")
    return code.launch("clear", (ceil_div(size, MOST_LANES), 1), warps=4)


def _each_class(group: Group, target: Target, keys: View, places: View, kept: View) -> Launch:
    [node] = group.nodes
    (scores, boxes), attrs = group.indexed[node], attributes(node)
    code, (pictures, classes, count) = Code(group, target), scores.shape
    row, boxes = _Row(code, scores, keys, attrs["most"]), boxes.broadcast((pictures, classes, count, 4))
    code.write(f"""
        boxes = {row.start_of(boxes, 2)}
        places = {row.start_of(places)}
        first_place = (row % {classes}).to(tl.int64) * {count}
    """)

    def box_at(index: str, mask: str) -> list[str]:
        """Its low corner, its high corner and its area. With a NaN in it, a box overlaps nothing."""
        places = (f"boxes + {index} * {boxes.strides[2]} + {each * boxes.strides[3]}" for each in range(4))
        a, b, c, d = (code.let(f"tl.load({place}, {mask}, 0.0)") for place in places)
        ends = (f"tl.{end}imum({first}, {second})" for end in ("min", "max") for first, second in ((a, c), (b, d)))
        return list(map(code.let, [*ends, f"tl.abs({c} - {a}) * tl.abs({d} - {b})"]))

    def overlaps(down: list[str], across: list[str]) -> str:
        a, b = [f"{each}[:, None]" for each in down], [f"{each}[None, :]" for each in across]
        sides = (f"tl.minimum({a[at + 2]}, {b[at + 2]}) - tl.maximum({a[at]}, {b[at]})" for at in range(2))
        shared = code.let(" * ".join(f"tl.maximum({side}, 0.0)" for side in sides))
        return code.let(f"tl.div_rn({shared}, {a[4]} + {b[4]} - {shared}) > {literal(attrs['overlap'], _FLOAT)}")

    def suppress() -> None:
        own = box_at("index", "alive")
        code.write("done = taken * 0")
        with code.block("while done < taken:"):
            code.write("earlier = tl.load(places + done + slot, done + slot < taken, 0) - first_place")
            hits = overlaps(box_at("earlier", "done + slot < taken"), own)
            code.write(f"""
                alive = alive & (tl.max({hits}.to(tl.int32), 0) == 0)
                done += {row.at_a_time}
            """)
        # Each pass settles at least the best that was in doubt, and seldom are more than a few needed.
        code.write(f"""
            beats = {overlaps(own, own)} & is_better
            entered = alive
            changes = count
            while changes > 0:
                spared = entered & (tl.max((beats & alive[:, None]).to(tl.int32), 0) == 0)
                changes = tl.sum((spared != alive).to(tl.int32))
                alive = spared
        """)

    with row.candidates(least=attrs["least"], thin=suppress):
        row.keep(places, "first_place + index")
        row.keep(kept, "tl.load(scores + index, alive)")
        row.stop_if_outdone(kept, attrs["total"])
    # A fused multiply-add rounds once where TensorFlow rounds twice, and an overlap at the threshold would show that.
    launch = row.launch("suppress")
    return replace(launch, kernel=replace(launch.kernel, contracts=False))


def _merge_classes(group: Group, target: Target, keys: View, places: View, kept: View) -> Launch:
    [(_, picks)], code = group.stores, Code(group, target)
    all_places, all_kept = (each.reshaped((kept.shape[0], math.prod(kept.shape[1:]))) for each in (places, kept))
    assert all_places and all_kept
    row = _Row(code, all_kept, keys, picks.shape[1])
    with row.candidates(least=-math.inf):
        row.keep(picks, f"tl.load({row.start_of(all_places)} + index, alive)")
    row.fill(picks, -1)
    return row.launch("merge")


class _Row:
    """Writes the walk through one row of `scores`, which keeps at most `most`. `keys` is scratch memory."""

    def __init__(self, code: Code, scores: View, keys: View, most: int) -> None:
        self._code, self._scores, self._most, self._length = code, scores, most, scores.shape[-1]
        self._lanes = min(max(power_of_two(self._length), 32), MOST_LANES)
        self._index_bits = self._length.bit_length()
        self.at_a_time = min(self._lanes, MOST_AT_A_TIME)
        code.write(f"""
            row = {code.program_id()}
            lane = tl.arange(0, {self._lanes})
            slot = tl.arange(0, {self.at_a_time})
            scores = {self.start_of(scores)}
            keys = {code.pointer(keys)} + row.to(tl.int64) * {keys.strides[0]}
        """)
        code.wait_for_operands()
        code.let_next_start()

    def start_of(self, view: View, inner_axes: int = 1) -> str:
        outer = zip(view.shape[:-inner_axes], view.strides[:-inner_axes], strict=True)
        return added([self._code.pointer(view), *terms("row", runs(outer))])

    @contextmanager
    def candidates(
        self, *, largest: bool = True, least: float | None = None, thin: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Within this, `index` and `alive` tell the next few. `thin` may clear some of `alive`, by `is_better`."""
        code = self._code
        code.write(f"""
            ceiling = tl.full([], {1 << (32 + self._index_bits)}, tl.int64)
            taken = tl.full([], 0, tl.int32)
        """)
        with code.block(f"while (ceiling > 0) & (taken < {self._most}):"):
            self._find_best_of_lanes(largest, least)
            self._lower_ceiling()
            with code.block("if count > 0:"):
                code.write(f"""
                    is_next = best > ceiling
                    tl.store(keys + tl.cumsum(is_next.to(tl.int32), 0) - 1, best, is_next)
                    tl.debug_barrier()
                    alive = slot < count
                    key = tl.load(keys + slot, alive, 0)
                    index = {self._length} - (key & {(1 << self._index_bits) - 1})
                    is_better = key[:, None] > key[None, :]
                """)
                thin()
                code.write("rank = taken + tl.sum((is_better & alive[:, None]).to(tl.int32), 0)")
                yield
                code.write("""
                    taken += tl.sum(alive.to(tl.int32))
                    tl.debug_barrier()
                """)

    def keep(self, view: View, expression: str) -> None:
        self._code.write(f"tl.store({self.start_of(view)} + rank, {expression}, alive & (rank < {self._most}))")

    def stop_if_outdone(self, kept: View, total: int) -> None:
        """If the classes of this picture have kept `total` that are better than any left here.

        Other blocks are writing there meanwhile. What is missed only delays the stop, and so changes no answer.
        """
        code, (_, classes, length) = self._code, kept.shape
        depth = min(length, ceil_div(_STEPS_AMONG_OTHERS * self._lanes, classes))
        with code.block("if ceiling > 0:"):
            code.write(f"""
                others = {code.pointer(kept)} + (row // {classes}).to(tl.int64) * {classes * length}
                better = tl.zeros([{self._lanes}], tl.int32)
                for part in tl.static_range({ceil_div(classes * depth, self._lanes)}):
                    at = part * {self._lanes} + lane
                    place = others + at // {depth} * {length} + at % {depth}
                    other = tl.load(place, at < {classes * depth}, float("-inf"), volatile=True)
                    better += ({_level("other", _FLOAT)} > (ceiling >> {self._index_bits})).to(tl.int32)
                ceiling = tl.where(tl.sum(better) >= {total}, 0, ceiling)
            """)

    def fill(self, view: View, number: float) -> None:
        """The places that nothing was kept in."""
        length, blanks = view.shape[-1], literal(number, view.dtype, f"[{self._lanes}]")
        self._code.write(f"""
            for first in range(0, {length}, {self._lanes}):
                free = first + lane
                is_free = (free >= tl.minimum(taken, {self._most})) & (free < {length})
                tl.store({self.start_of(view)} + free, {blanks}, is_free)
        """)

    def launch(self, name: str) -> Launch:
        return self._code.launch(
            name, (math.prod(self._scores.shape[:-1]), 1), warps=min(self._lanes // 32, _MOST_WARPS)
        )

    def _find_best_of_lanes(self, largest: bool, least: float | None) -> None:
        """The row is dealt out to lanes, and each keeps its two best that are not above the ceiling."""
        code, dtype, steps = self._code, self._scores.dtype, ceil_div(self._length, self._lanes)
        code.write(f"""
            best = tl.zeros([{self._lanes}], tl.int64)
            second = tl.zeros([{self._lanes}], tl.int64)
        """)
        with code.block(f"for step in tl.{'static_range' if steps <= _LONGEST_UNROLLED else 'range'}({steps}):"):
            code.write(f"""
                n = step * {self._lanes} + lane
                x = {widened(f"tl.load(scores + n * {self._scores.strides[-1]}, n < {self._length})", dtype)}
            """)
            passes = "" if least is None else f" & (x > {literal(least, _FLOAT)})"
            code.write(f"""
                found = ({_level("x", dtype, largest)} << {self._index_bits}) + ({self._length} - n)
                found = tl.where((n < {self._length}) & (found <= ceiling){passes}, found, 0)
                second = tl.maximum(second, tl.minimum(best, found))
                best = tl.maximum(best, found)
            """)

    def _lower_ceiling(self) -> None:
        """Whatever is above every second best is the best of its lane. If that is too many, halving finds fewer."""
        self._code.write(f"""
            ceiling = tl.max(second)
            count = tl.sum((best > ceiling).to(tl.int32))
            if count > {self.at_a_time}:
                too_high = tl.max(best)
                while count > {self.at_a_time}:
                    middle = (ceiling + too_high) >> 1
                    above = tl.sum((best > middle).to(tl.int32))
                    is_enough = above >= {min(self._most, self.at_a_time * 3 // 4)}
                    too_high = tl.where(is_enough, too_high, middle)
                    ceiling = tl.where(is_enough, middle, ceiling)
                    count = tl.where(is_enough, above, count)
        """)


def _level(x: str, dtype: np.dtype, largest: bool = True) -> str:
    """A number from 0 to 2**32 that is higher for a better score. The two zeros are equal, and NaN is the largest."""
    if is_floating(dtype):
        size = f"({x}.to(tl.int32, bitcast=True) & {2**31 - 1})"
        x = f"tl.where({x} != {x}, {2**31 - 1}, tl.where({x} < 0, -{size}, {size}))"
    return f"(({x}.to(tl.int32){'' if largest else ' ^ -1'}).to(tl.int64) + {2**31})"


def _end_of(view: View) -> int:
    """In bytes, and a multiple of 16."""
    return ceil_div((view.offset + math.prod(view.shape)) * view.dtype.itemsize, 16) * 16
