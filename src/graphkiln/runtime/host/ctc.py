"""Decoding of sequences. CTC's logits are [time, batch, classes], and its results are sparse tensors of labels."""

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import as_sparse

_NEVER = -math.inf


@computes("CTCGreedyDecoder")
def greedy(logits: np.ndarray, lengths: np.ndarray, *, merge: int, blank: int) -> tuple[np.ndarray, ...]:
    sequences, classes = _sequences(logits, lengths), logits.shape[2]
    if not -classes <= blank < classes:
        raise InputError(f"its blank {blank} is not one of its {classes} classes")
    paths = [[each for each in _merged(steps.argmax(1), merge) if each != blank % classes] for steps in sequences]
    return *_sparse(paths), np.array([-steps.max(1).sum() for steps in sequences]).reshape(-1, 1)


@computes("CTCBeamSearchDecoder")
def beam_search(
    logits: np.ndarray, lengths: np.ndarray, *, width: int, paths: int, merge: int
) -> tuple[np.ndarray, ...]:
    beams = [_search(steps, width)[:paths] for steps in _sequences(logits, lengths)]
    if any(len(beam) < paths for beam in beams):
        raise InputError(f"a sequence has fewer than {paths} possible paths")
    ranked = [_sparse([_merged(beam[rank].labels(), merge) for beam in beams]) for rank in range(paths)]
    totals = np.array([[prefix.total for prefix in beam] for beam in beams]).reshape(-1, paths)
    return *itertools.chain(*zip(*ranked, strict=True)), totals


@computes("GatherTree")
def follow_beams(tokens: np.ndarray, parents: np.ndarray, lengths: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Each final beam's own tokens, as [time, batch, beam]. All that follow an end token are end tokens."""
    steps, batch, width = tokens.shape
    if parents.shape != tokens.shape or lengths.shape != (batch,):
        raise InputError(f"its parents and lengths do not fit its tokens of shape {list(tokens.shape)}")
    paths, beams = np.full_like(tokens, end), np.tile(np.arange(width), (batch, 1))
    for time in reversed(range(steps)):
        live = time < lengths
        if (beams < 0).any():
            raise InputError("a beam's parent is negative")
        paths[time, live], beams[live] = (np.take_along_axis(each[time], beams, 1)[live] for each in (tokens, parents))
    return np.where(np.logical_or.accumulate(paths == end), end, paths)


def _sequences(logits: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    steps, batch, _ = logits.shape
    if lengths.shape != (batch,) or not steps or (lengths > steps).any():
        raise InputError(f"its lengths {lengths.tolist()} do not fit {batch} sequences of {steps} steps")
    return [logits[: max(length, 0), row] for row, length in enumerate(lengths)]


def _merged(labels: Iterable[int], merge: int) -> list[int]:
    return [label for label, _ in itertools.groupby(labels)] if merge else list(labels)


def _sparse(paths: Sequence[list[int]]) -> tuple[np.ndarray, ...]:
    return as_sparse(list(map(len, paths)), np.array([*itertools.chain(*paths)], np.int64))


@dataclass(eq=False, slots=True)
class _Prefix:
    """Some labels, with the log probabilities of the alignments that give them."""

    parent: "_Prefix | None"
    label: int
    children: dict[int, "_Prefix"] = field(default_factory=dict)
    total: float = _NEVER
    """Never, for a prefix that is not in the beam."""
    after_blank: float = _NEVER
    after_label: float = _NEVER
    earlier_total: float = _NEVER
    earlier_after_blank: float = _NEVER

    def before(self, label: int) -> float:
        """One step ago, over the alignments in which `label` would be a new one."""
        return self.earlier_after_blank if label == self.label else self.earlier_total

    def labels(self) -> list[int]:
        labels, prefix = [], self
        while prefix.parent is not None:
            labels.append(prefix.label)
            prefix = prefix.parent
        return labels[::-1]

    def __lt__(self, other: "_Prefix") -> bool:
        return self.total < other.total


def _search(logits: np.ndarray, width: int) -> list[_Prefix]:
    """The final beam, best first. The last class is the blank."""
    beam = [_Prefix(None, -1, total=0.0, after_blank=0.0)]
    wide = logits.astype(np.float64)
    for scores in wide - np.logaddexp.reduce(wide, axis=1, keepdims=True):
        _stay(beam, scores.tolist())
        beam = sorted(_extend(beam, scores[:-1], width), reverse=True)
    return beam


def _stay(beam: list[_Prefix], scores: list[float]) -> None:
    for prefix in beam:
        prefix.earlier_total, prefix.earlier_after_blank = prefix.total, prefix.after_blank
    for prefix in beam:
        if prefix.parent is not None:
            if prefix.parent.total > _NEVER:
                prefix.after_label = float(np.logaddexp(prefix.after_label, prefix.parent.before(prefix.label)))
            prefix.after_label += scores[prefix.label]
        prefix.after_blank = prefix.earlier_total + scores[-1]
        prefix.total = float(np.logaddexp(prefix.after_blank, prefix.after_label))


def _extend(beam: list[_Prefix], scores: np.ndarray, width: int) -> list[_Prefix]:
    """Prefixes are tried in TensorFlow's order, since one that loses its place on the way is not extended."""
    heap = sorted(beam)

    def bar() -> float:
        return heap[0].total if len(heap) == width else _NEVER

    for prefix in beam:
        if prefix.earlier_total <= bar():
            continue
        hopeful = np.flatnonzero(scores > bar() - prefix.earlier_total).tolist()
        for label in sorted({*hopeful, *prefix.children}):
            child = prefix.children.get(label) or _Prefix(prefix, label)
            if child.total > _NEVER:
                continue
            if (total := prefix.before(label) + float(scores[label])) <= bar():
                child.earlier_total = _NEVER
                continue
            child.total, child.after_label, child.after_blank = total, total, _NEVER
            prefix.children[label] = child
            if len(heap) == width:
                heapq.heappop(heap).total = _NEVER
            heapq.heappush(heap, child)
    return heap
