"""How near one output is to the reference's, gathered batch by batch."""

import math
from dataclasses import dataclass, fields

import numpy as np

from graphkiln.errors import InputError
from graphkiln.verify.subject import as_floats

ERROR_LIMITS = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "int8": 5e-2, "fp8": 5e-2}
WORST_SAMPLE = 5
"""One sample's error may be this many times the limit."""

_SMALLEST_SCALE = 1e-6
_SHARE_OF_OFFSET = 0.05
_MASK = 1e8
_TIE = 1e-3


@dataclass(frozen=True)
class Thresholds:
    max_error: float | None = None
    """RMS error over the spread of the reference's values. By default, the precision's own limit."""
    min_confident_agreement: float = 0.99
    """On the top class, where the reference gives it at least twice the runner-up's probability."""
    min_agreement: float = 0.90
    """On the top class of all samples, and on detections."""
    max_accuracy_loss: float = 0.01
    """Against the labels, if they are given."""

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            highest = math.inf if name == "max_error" else 1
            if (value := getattr(self, name)) is not None and not 0 <= value <= highest:
                raise InputError(f"The threshold {name} is {value}, but must be a share, such as 0.01 for 1%.")


@dataclass(frozen=True)
class Measure:
    output: str
    name: str
    value: float | None
    """None where the two sides cannot be compared, which fails."""
    limit: float
    is_floor: bool = False

    def __post_init__(self) -> None:
        """A report is saved as JSON, which takes none of NumPy's scalars."""
        object.__setattr__(self, "value", None if self.value is None else float(self.value))
        object.__setattr__(self, "limit", float(self.limit))

    @property
    def passed(self) -> bool:
        return self.value is not None and (self.value >= self.limit if self.is_floor else self.value <= self.limit)

    def __str__(self) -> str:
        if self.value is None:
            return f"{self.output!r}: {self.name}"
        bound = "at least" if self.is_floor else "at most"
        return f"{self.output!r}: {self.name} {percent(self.value)} ({bound} {percent(self.limit)})"


def percent(share: float) -> str:
    return f"{share:,.0%}" if share >= 1 else f"{100 * share:.3g}%"


class Errors:
    """Relative to the spread of the reference's values, since an offset that all share would hide a wrong signal."""

    def __init__(self) -> None:
        self._sums = np.zeros(4)  # count, values, squares, squared errors
        self._samples: list[np.ndarray] = []
        self._strays = False

    def add(self, got: np.ndarray, want: np.ndarray, rows: int = 1) -> None:
        shape = (rows if want.shape[:1] == (rows,) else 1, -1 if want.size else 0)
        got, want = as_floats(got).reshape(shape), as_floats(want).reshape(shape)
        with np.errstate(all="ignore"):
            # Masks and infinities must be there on both sides, and then do not count.
            apart = ~(np.abs(want) < _MASK) & np.isclose(got, want, rtol=1e-3, equal_nan=True)
            got, want = np.where(apart, 0, got), np.where(apart, 0, want)
            sums = np.stack([(~apart).sum(1), want.sum(1), (want**2).sum(1), ((got - want) ** 2).sum(1)], 1)
        if np.isfinite(sums).all():
            self._sums += sums.sum(0)
            self._samples.append(np.sqrt(sums[:, 2:] / sums[:, :1].clip(1)))
        else:
            self._strays = True

    @property
    def overall(self) -> float:
        return math.inf if self._strays else math.sqrt(self._sums[3] / max(self._sums[0], 1)) / self._scale

    @property
    def worst(self) -> float:
        shares = (each[:, 1] / np.maximum(each[:, 0], self._scale) for each in self._samples)
        return max((float(each.max(initial=0)) for each in shares), default=0)

    @property
    def _scale(self) -> float:
        mean, square = self._sums[1:3] / max(self._sums[0], 1)
        return max(math.sqrt(max(square - mean**2, 0)), _SHARE_OF_OFFSET * math.sqrt(square), _SMALLEST_SCALE)

    def measures(self, output: str, limit: float, *, each_sample: bool = True) -> list[Measure]:
        if self._strays:
            return [Measure(output, "NaN or infinity is not where the reference has it", None, 0)]
        worst = Measure(output, "error of the worst sample", self.worst, WORST_SAMPLE * limit)
        return [Measure(output, "error", self.overall, limit), *[worst] * each_sample]


class Share:
    """Of cases in which something held."""

    def __init__(self) -> None:
        self.held = self.cases = 0.0

    def add(self, held: np.ndarray) -> None:
        self.held += int(held.sum())
        self.cases += held.size

    def measures(self, output: str, name: str, least: float) -> list[Measure]:
        return [Measure(output, name, self.held / self.cases, least, is_floor=True)] if self.cases else []


class Classes:
    """Agreement on the top class, along the last axis."""

    def __init__(self, *, are_probabilities: bool) -> None:
        self._are_probabilities = are_probabilities
        self.all, self.confident = Share(), Share()

    def add(self, got: np.ndarray, want: np.ndarray) -> None:
        if not want.size or want.shape[-1:] <= (1,):
            return
        with np.errstate(all="ignore"):
            logits = np.log(as_floats(want)) if self._are_probabilities else as_floats(want)
            second, best = np.moveaxis(np.partition(logits, -2)[..., -2:], -1, 0)
            picked = np.take_along_axis(logits, as_floats(got).argmax(-1, keepdims=True), -1)[..., 0]
            agrees = ~(best - picked > _TIE * min(float(np.ptp(logits)), 1))
            self.all.add(agrees)
            self.confident.add(agrees[best - second >= math.log(2)])


class Accuracy:
    def __init__(self) -> None:
        self._engine, self._reference = Share(), Share()

    def add(self, got: np.ndarray, want: np.ndarray, labels: np.ndarray) -> None:
        for share, array in ((self._engine, got), (self._reference, want)):
            picked = array if array.dtype.kind in "iu" else as_floats(array).argmax(-1)
            if picked.size == labels.size:
                share.add(picked.reshape(-1) == labels)

    def measures(self, output: str, limit: float) -> list[Measure]:
        if not (cases := self._reference.cases):
            return []
        name = f"loss of accuracy (the reference has {percent(self._reference.held / cases)})"
        return [Measure(output, name, (self._reference.held - self._engine.held) / cases, limit)]
