"""Compare two lists of detections, whose order and length may differ."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphkiln.samples import Arrays
from graphkiln.verify.measures import Errors, Measure, Share
from graphkiln.verify.subject import as_floats

LEAST_OVERLAP = 0.7


class Detections:
    """Boxes match if they overlap and have one class. The outputs that go with them are compared pair by pair."""

    def __init__(self, boxes: str, others: Sequence[str]) -> None:
        self.boxes, self._others = boxes, others
        self._matched = Share()
        self._errors: dict[str, Errors] = {}

    def add(self, got: Arrays, want: Arrays) -> None:
        for ours, theirs in zip(self._pictures(got), self._pictures(want), strict=True):
            classes = [name for name in theirs if name in ours and name != self.boxes and _are_classes(theirs[name])]
            overlaps = _overlaps(theirs[self.boxes][:, :4], ours[self.boxes][:, :4])
            for name in classes[:1]:
                overlaps *= theirs[name][:, np.newaxis] == ours[name]
            pairs = np.array(list(_paired(overlaps)), int).reshape(-1, 2).T
            # By score, since a detection near the threshold may come and go.
            for side, matched in ((theirs, pairs[0]), (ours, pairs[1])):
                scores = (array for name, array in side.items() if array.ndim == 1 and name not in classes)
                weights = np.nan_to_num(np.abs(next(scores, np.ones(len(side[self.boxes])))), nan=1)
                self._matched.held += weights[matched].sum()
                self._matched.cases += weights.sum()
            for name in (name for name in theirs if name in ours and name not in classes):
                self._errors.setdefault(name, Errors()).add(ours[name][pairs[1]], theirs[name][pairs[0]])

    def measures(self, least: float, limit: float) -> list[Measure]:
        """None if neither side found anything."""
        errors = (each.measures(name, limit, each_sample=False) for name, each in self._errors.items())
        matched = self._matched.measures(self.boxes, "matched detections", least)
        return matched and matched + [measure for each in errors for measure in each]

    def _pictures(self, answers: Arrays) -> Iterator[Mapping[str, np.ndarray]]:
        """The detections of each, without the empty boxes that pad the list."""
        places = answers[self.boxes].shape[:-1]
        names = [name for name in (self.boxes, *self._others) if answers[name].shape[: len(places)] == places]
        arrays = {name: as_floats(answers[name]) for name in names if answers[name].dtype.kind != "O"}
        for picture in np.ndindex(places[:-1]):
            found = arrays[self.boxes][picture][:, :4].any(1)
            yield {name: array[picture][found] for name, array in arrays.items()}


def _are_classes(array: np.ndarray) -> bool:
    return array.ndim == 1 and bool((array == np.rint(array)).all())


def _overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union. Boxes with no area overlap if they are in one place."""
    a, b = np.sort(first.reshape(-1, 1, 2, 2), -2), np.sort(second.reshape(1, -1, 2, 2), -2)
    common = (np.minimum(a[..., 1, :], b[..., 1, :]) - np.maximum(a[..., 0, :], b[..., 0, :])).clip(0).prod(-1)
    union = np.diff(a, axis=-2).prod((-2, -1)) + np.diff(b, axis=-2).prod((-2, -1)) - common
    with np.errstate(all="ignore"):
        return np.where(np.isclose(a, b, rtol=1e-2).all((-2, -1)), 1, 0).clip(np.nan_to_num(common / union))


def _paired(overlaps: np.ndarray) -> Iterator[tuple[int, int]]:
    for row, candidates in enumerate(overlaps):
        if candidates.size and candidates[column := int(candidates.argmax())] >= LEAST_OVERLAP:
            overlaps[:, column] = 0
            yield row, column
