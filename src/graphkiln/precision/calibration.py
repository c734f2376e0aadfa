"""The calibration file: JSON, keyed by TensorFlow's tensor names. docs/precision.md describes it."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from graphkiln.errors import InputError
from graphkiln.precision.histogram import CALIBRATORS
from graphkiln.precision.quantize import Range
from graphkiln.precision.scheme import EIGHT_BIT, Scheme
from graphkiln.writing import replacing

FORMAT = "graphkiln calibration"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Calibration:
    model_sha256: str
    samples: int
    """How many it was made from. None were needed if the model states its own ranges."""
    ranges: Mapping[str, Mapping[str, Range]]
    """By tensor, and then by calibrator."""
    histograms: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For people to look at: counts in equal bins over the range that "max" gives."""
    plans: Sequence[Scheme] = ()
    """Those that passed on held-out samples."""
    calibrator: str = "max"
    """The one that did best, for a build that has neither a plan nor samples."""

    def by(self, calibrator: str) -> dict[str, Range]:
        return {name: each.get(calibrator, each["max"]) for name, each in self.ranges.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(Path(path)) as stream:
            stream.write(self.to_json().encode())

    def to_json(self) -> str:
        """One line for each tensor, so that the file can be searched and compared."""
        head = {"format": FORMAT, "format_version": FORMAT_VERSION, "model_sha256": self.model_sha256}
        head |= {"samples": self.samples, "calibrator": self.calibrator, "plans": list(map(asdict, self.plans))}
        lines = [
            f"    {json.dumps(name)}: {json.dumps({**each, 'histogram': self.histograms.get(name, [])})}"
            for name, each in self.ranges.items()
        ]
        return json.dumps(head, indent=2).removesuffix("\n}") + ',\n  "tensors": {\n' + ",\n".join(lines) + "\n  }\n}\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.from_json(path.read_bytes(), str(path))
        except OSError as error:
            raise InputError(f"Cannot read the calibration {path}: {error.strerror}.") from None

    @classmethod
    def from_json(cls, text: bytes, name: str) -> Self:
        """Members that it does not know are passed over, so that the format can grow."""
        try:
            content = json.loads(text)
            if content["format"] != FORMAT:
                raise KeyError("format")
            if content["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{name} has format version {content['format_version']}, and this graphkiln reads up to "
                    f"{FORMAT_VERSION}. Upgrade graphkiln."
                )
            tensors = content["tensors"]
            return cls(
                str(content["model_sha256"]),
                int(content["samples"]),
                {tensor: _ranges(tensor, entry) for tensor, entry in tensors.items()},
                {tensor: list(map(int, entry.get("histogram", ()))) for tensor, entry in tensors.items()},
                [_plan(entry) for entry in content["plans"] if entry["precision"] in EIGHT_BIT],
                str(content.get("calibrator", "max")),
            )
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{name} is damaged, or is not a graphkiln calibration: {reason}.") from None


def _ranges(tensor: str, entry: Mapping[str, Any]) -> dict[str, Range]:
    ranges = {}
    for calibrator in (each for each in CALIBRATORS if each in entry or each == "max"):
        low, high = map(float, entry[calibrator])
        if not (math.isfinite(low + high) and low <= high and (low or high)):
            raise ValueError(f"the range of {tensor!r} is from {low} to {high}")
        ranges[calibrator] = low, high
    return ranges


def _plan(entry: Mapping[str, Any]) -> Scheme:
    raised, wide = (tuple(map(str, entry[key])) for key in ("raised", "wide"))
    return Scheme(entry["precision"], bool(entry["for_gpu"]), str(entry["calibrator"]), raised, wide)
