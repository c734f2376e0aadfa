"""The kinds of non-maximum suppression that ONNX lacks."""

import heapq
from collections.abc import Callable

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes


@computes("SoftNonMaxSuppression")
def soft(
    boxes: np.ndarray, scores: np.ndarray, most: np.ndarray, limit: np.ndarray, least: np.ndarray, sigma: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if boxes.shape != (*scores.shape, 4) or not 0 <= limit <= 1 or sigma < 0:
        raise InputError("it needs four corners for each score, a threshold from 0 to 1, and a sigma of at least 0")
    alive = np.flatnonzero(scores > least)
    corners = boxes[alive].T
    low, high = np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])
    areas = (high - low).prod(0)

    def lower(current: np.ndarray, best: int) -> None:
        sides = np.minimum(high, high[:, [best]]) - np.maximum(low, low[:, [best]])
        shared = sides.clip(min=0).prod(0)
        overlaps = np.divide(shared, areas + areas[best] - shared, out=np.zeros_like(shared), where=shared > 0)
        if sigma > 0:
            current *= np.exp(-0.5 / sigma * overlaps * overlaps)
        else:
            current[overlaps > limit] = -np.inf

    kept, final_scores = _select(scores[alive], most, least, lower)
    return alive[kept], final_scores


@computes("NonMaxSuppressionWithOverlaps")
def by_overlaps(
    overlaps: np.ndarray, scores: np.ndarray, most: np.ndarray, limit: np.ndarray, least: np.ndarray
) -> np.ndarray:
    if overlaps.shape != scores.shape * 2:
        raise InputError(f"its overlaps of shape {list(overlaps.shape)} do not fit {scores.size} scores")

    def lower(current: np.ndarray, best: int) -> None:
        current[overlaps[:, best] > limit] = -np.inf

    return _select(scores, most, least, lower)[0]


def _select(
    scores: np.ndarray, most: np.ndarray, least: np.ndarray, lower: Callable[[np.ndarray, int], None]
) -> tuple[np.ndarray, np.ndarray]:
    """Take the best, let it `lower` the scores of the others, and go on. Of equals, the first is taken."""
    if most < 0:
        raise InputError(f"it cannot keep {most} boxes")
    current = scores.copy()
    queue = [(-score, index) for index, score in enumerate(scores.tolist()) if score > least]
    heapq.heapify(queue)
    kept: dict[int, float] = {}
    while queue and len(kept) < most:
        queued, index = heapq.heappop(queue)
        if (score := float(current[index])) == -queued:
            kept[index] = score
            lower(current, index)
        elif score > least:
            heapq.heappush(queue, (-score, index))
    return np.array([*kept], np.int64), np.array([*kept.values()])
