"""Choose a tactic for each group by timing: first each on its own, then the best few within the whole program."""

import hashlib
import json
import logging
import statistics
from collections.abc import Sequence
from dataclasses import replace

from graphkiln.errors import UnsupportedError
from graphkiln.runtime.cuda.device.interface import Device, Replay, Step
from graphkiln.runtime.cuda.fusion import Fused, Group
from graphkiln.runtime.cuda.kernels import tactics_for
from graphkiln.runtime.cuda.kernels.tactic import Launch, Tactic
from graphkiln.runtime.cuda.memory import Memory
from graphkiln.runtime.cuda.schedule import Schedule
from graphkiln.runtime.cuda.store import Store

_CHAIN = 8  # copies of a kernel that are timed in a row, as in a network
_SECONDS_PER_TIMING = 0.002
_RIVALS = 4
_CLOSE_ENOUGH = 1.5  # times the best time alone, for a tactic to be tried within the program
_LONGEST_REFINED = 0.0015  # seconds; in a longer program each kernel fills the GPU, and its neighbours matter little

log = logging.getLogger(__name__)


class Tuner:
    def __init__(self, device: Device, memory: Memory, store: Store) -> None:
        self._device, self._memory, self._store = device, memory, store

    def choose(self, fused: Fused) -> list[Tactic]:
        """The tactics come back with their kernels loaded."""
        options, keys = self._options(fused)
        if (chosen := self._recalled(options, keys)) is None:
            if self._device.target.is_interpreted:
                chosen = [tactics[0] for tactics in options]
            else:
                chosen = self._refined(fused, self._rivals(fused, options, keys), keys)
                self._store.put(_digest(keys), json.dumps([tactic.name for tactic in chosen]).encode())
        return self._put_to_use(fused, chosen, keys)

    def recall(self, fused: Fused) -> list[Tactic] | None:
        """As `choose`, if that has been done before."""
        options, keys = self._options(fused)
        chosen = self._recalled(options, keys)
        return None if chosen is None else self._put_to_use(fused, chosen, keys)

    def seconds_alone(self, group: Group, tactics: Sequence[Tactic]) -> list[float]:
        """With its operands in the cache, and each launch right after the one before."""
        schedule = Schedule(Fused([group], [], []), [max(tactic.scratch for tactic in tactics)])
        arena, counters = self._device.allocate(schedule.nbytes), self._memory.counters(1)
        constants, times = self._memory.constants(tactics), []
        for tactic in tactics:
            once = schedule.steps([tactic], arena, counters, constants)
            chain: list[Step] = [replace(step, after=[index - 1][:index]) for index, step in enumerate(once * _CHAIN)]
            times.append(self.seconds(self._device.record(chain)) / _CHAIN)
        return times

    def _options(self, fused: Fused) -> tuple[list[list[Tactic]], list[str]]:
        options = [tactics_for(group, self._device.target) for group in fused.groups]
        return options, list(map(self._key, options))

    def _recalled(self, options: list[list[Tactic]], keys: list[str]) -> list[Tactic] | None:
        if not self._device.target.own_kernels:
            return [tactics[0] for tactics in options]
        saved = self._store.get(_digest(keys))
        return list(map(_named, options, json.loads(saved))) if saved else None

    def _put_to_use(self, fused: Fused, chosen: list[Tactic], keys: list[str]) -> list[Tactic]:
        self._loadable(fused.groups, [[tactic] for tactic in chosen])
        self._store.mark_in_use([_digest(keys), *(kernel.digest for tactic in chosen for kernel in tactic.kernels)])
        return chosen

    def _key(self, tactics: Sequence[Tactic]) -> str:
        """The first tactic's source and sizes say all there is to say about a group."""
        launches = [call for call in tactics[0].calls if isinstance(call, Launch)]
        sizes = [(call.grid, [each for each in call.arguments if isinstance(each, int)]) for call in launches]
        names = [tactic.name for tactic in tactics]
        return _digest([self._device.target.name, names, sizes, [call.kernel.digest for call in launches]])

    def _rivals(self, fused: Fused, options: list[list[Tactic]], keys: list[str]) -> list[list[Tactic]]:
        """For each group, the tactics that are fastest alone, best first."""
        times = {key: json.loads(saved) for key in keys if (saved := self._store.get(key))}
        new = {key: index for index, key in enumerate(keys) if key not in times}
        log.info("Compiling and timing %d kernels.", sum(len(options[index]) for index in new.values()))
        groups = [fused.groups[index] for index in new.values()]
        for key, group, tactics in zip(
            new, groups, self._loadable(groups, [options[i] for i in new.values()]), strict=True
        ):
            seconds = self.seconds_alone(group, tactics) if len(tactics) > 1 else [0.0]
            times[key] = {tactic.name: each for tactic, each in zip(tactics, seconds, strict=True)}
            self._store.put(key, json.dumps(times[key]).encode())
        rivals = []
        for tactics, key in zip(options, keys, strict=True):
            best = sorted(times[key], key=times[key].get)[:_RIVALS]
            close = [name for name in best if times[key][name] <= times[key][best[0]] * _CLOSE_ENOUGH]
            rivals.append([_named(tactics, name) for name in close])
        return self._loadable(fused.groups, rivals)

    def _refined(self, fused: Fused, rivals: list[list[Tactic]], keys: list[str]) -> list[Tactic]:
        """Alone, a kernel has the whole GPU and a warm cache. Among others, a more modest one is often better.

        Groups that are alike, as in a transformer's layers or a loop's rounds, change together.
        """
        chosen = [tactics[0] for tactics in rivals]
        if len(chosen) < _CHAIN:
            return chosen
        schedule = Schedule(fused, [max(tactic.scratch for tactic in tactics) for tactics in rivals])
        arena, counters = self._device.allocate(schedule.nbytes), self._memory.counters(len(chosen))
        constants = self._memory.constants(tactic for tactics in rivals for tactic in tactics)

        def recorded(tactics: list[Tactic]) -> Replay:
            return self._device.record(schedule.steps(tactics, arena, counters, constants))

        best = recorded(chosen)
        if self.seconds(best) > _LONGEST_REFINED:
            return chosen
        for key, tactics in dict(zip(keys, rivals, strict=True)).items():
            for tactic in tactics[1:]:
                trial = [_named(rivals[at], tactic.name) if keys[at] == key else old for at, old in enumerate(chosen)]
                if self._is_faster(replay := recorded(trial), best):
                    chosen, best = trial, replay
        return chosen

    def _is_faster(self, replay: Replay, other: Replay) -> bool:
        """In turns, since the GPU's clock drifts by more than one kernel can gain."""
        return all(self._device.seconds(replay, 6) < self._device.seconds(other, 6) for _ in range(3))

    def seconds(self, replay: Replay) -> float:
        repeats = round(_SECONDS_PER_TIMING / self._device.seconds(replay, 1))
        return statistics.median(self._device.seconds(replay, min(max(repeats, 1), 8)) for _ in range(3))

    def _loadable(self, groups: Sequence[Group], options: list[list[Tactic]]) -> list[list[Tactic]]:
        failures = self._device.load([kernel for tactics in options for tactic in tactics for kernel in tactic.kernels])
        for reason in set(failures.values()):
            log.info("A kernel is left out, which may cost speed: %s", reason)
        kept = [[tactic for tactic in tactics if failures.keys().isdisjoint(tactic.kernels)] for tactics in options]
        for group, tactics, left in zip(groups, options, kept, strict=True):
            if not left:
                reason = next(failures[kernel] for kernel in tactics[0].kernels if kernel in failures)
                raise UnsupportedError(f"the kernel for node {group.name!r} does not compile: {reason}")
        return kept


def _named(tactics: Sequence[Tactic], name: str) -> Tactic:
    return next(tactic for tactic in tactics if tactic.name == name)


def _digest(description: object) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:32]
