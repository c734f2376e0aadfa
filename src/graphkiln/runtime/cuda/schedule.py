"""Which kernels wait for which, and where each tensor lies in the arena."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from graphkiln.runtime.cuda.device.interface import Placed, Step, rounded_up
from graphkiln.runtime.cuda.fusion import Fused
from graphkiln.runtime.cuda.kernels.tactic import COUNTERS, FAULTS, SCRATCH, LibraryCall, Tactic
from graphkiln.runtime.cuda.views import Buffer, View


@dataclass
class _Life:
    """Sets of groups, as bits."""

    users: int = 0
    before: int = -1
    """The groups that have ended before any of its users starts."""

    def meets(self, other: "_Life") -> bool:
        return bool(self.users & ~other.before and other.users & ~self.before)


class Schedule:
    """The arena starts with the inputs, the faults and the outputs, so that one copy each way serves a call."""

    def __init__(self, fused: Fused, scratch: Sequence[int]) -> None:
        """`scratch` has the bytes that each group needs for itself."""
        self._scratch = [Buffer(nbytes) for nbytes in scratch]
        self._after: list[list[int]] = []
        self.offsets: dict[Buffer, int] = {}
        self.nbytes = 0
        for view in fused.inputs:
            self._append(view.buffer, view.buffer.nbytes)
        faults = self.nbytes
        self._append(FAULTS, 8 * sum(len(group.checks) for group in fused.groups))
        for view in fused.outputs:
            self._append(view.buffer, view.buffer.nbytes)
        self.down = slice(faults, self.nbytes)
        self._pack(self._order(fused))

    def steps(
        self,
        tactics: Sequence[Tactic],
        arena: torch.Tensor,
        counters: torch.Tensor,
        constants: Mapping[Buffer, torch.Tensor],
    ) -> list[Step]:
        """`counters` is zeros, `COUNTERS.nbytes` of them for each group."""

        def placed(view: View, group: int) -> Placed:
            if view.buffer is COUNTERS:
                return Placed(view, counters, group * COUNTERS.nbytes)
            if view.buffer.content is not None:
                return Placed(view, constants[view.buffer], 0)
            return Placed(view, arena, self.offsets[self._scratch[group] if view.buffer is SCRATCH else view.buffer])

        steps: list[Step] = []
        ends, last_library = list[int](), list[int]()
        for group, tactic in enumerate(tactics):
            after = [ends[earlier] for earlier in self._after[group]]
            for call in tactic.calls:
                if isinstance(call, LibraryCall):  # they share a workspace
                    after, last_library = sorted({*after, *last_library}), [len(steps)]
                arguments = [each if isinstance(each, int) else placed(each, group) for each in call.arguments]
                steps.append(Step(call, arguments, after))
                after = [len(steps) - 1]
            ends.append(len(steps) - 1)
        return steps

    def _append(self, buffer: Buffer, nbytes: int) -> None:
        self.offsets[buffer] = self.nbytes
        self.nbytes += rounded_up(nbytes)

    def _order(self, fused: Fused) -> dict[Buffer, _Life]:
        """Groups that write to one buffer write to parts of it, and need not wait for each other."""
        writers: dict[Buffer, int] = defaultdict(int)
        lives: dict[Buffer, _Life] = defaultdict(_Life)
        ancestors: list[int] = []
        for index, group in enumerate(fused.groups):
            direct = indirect = 0
            for buffer in group.reads:
                direct |= writers[buffer]
            for earlier in _members(direct):
                indirect |= ancestors[earlier]
            ancestors.append(direct | indirect)
            self._after.append(list(_members(direct & ~indirect)))
            for buffer in group.writes:
                writers[buffer] |= 1 << index
            for buffer in (*group.buffers, self._scratch[index]):
                if buffer.content is None and buffer not in self.offsets:
                    lives[buffer].users |= 1 << index
                    lives[buffer].before &= ancestors[index]
        return lives

    def _pack(self, lives: Mapping[Buffer, _Life]) -> None:
        """The largest first, each in the lowest gap among those that can be in use at the same time."""
        floor = self.nbytes
        taken: list[tuple[int, int, _Life]] = []
        for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
            start, size, life = floor, rounded_up(buffer.nbytes), lives[buffer]
            if not buffer.nbytes:
                continue
            for low, high in sorted((low, high) for low, high, other in taken if life.meets(other)):
                if start + size <= low:
                    break
                start = max(start, high)
            taken.append((start, start + size, life))
            self.offsets[buffer], self.nbytes = start, max(self.nbytes, start + size)


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1
