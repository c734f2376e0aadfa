"""What a build is asked for."""

from dataclasses import dataclass

import numpy as np

from graphkiln.errors import InputError, listing
from graphkiln.precision import EIGHT_BIT, Calibration
from graphkiln.precision.histogram import CALIBRATORS
from graphkiln.samples import Samples
from graphkiln.verify.measures import Thresholds
from graphkiln.verify.reference import REFERENCES

TARGETS = ("cpu", "cuda")


@dataclass(frozen=True)
class Wishes:
    precision: str
    on_gpu: bool
    """Whether the build runs on one."""
    target: str | None
    """The device that the plan is for, if that is another."""
    samples: Samples | None
    labels: np.ndarray | None
    calibration: Calibration | None
    calibrator: str | None
    reference: str
    thresholds: Thresholds
    force: bool

    def __post_init__(self) -> None:
        for name, choices in {"target": TARGETS, "calibrator": CALIBRATORS, "reference": REFERENCES}.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(f"Unknown {name} {value!r}. Choose from {listing(choices)}.")
        if self.labels is not None and not self.samples:
            raise InputError("Labels are given, but no samples for them to label.")
        if (self.calibration or self.calibrator) and self.precision not in ("auto", *EIGHT_BIT):
            raise InputError(f"Calibration is for int8 and fp8, but the precision is {self.precision}.")

    @property
    def for_gpu(self) -> bool:
        return self.target == "cuda" if self.target else self.on_gpu
