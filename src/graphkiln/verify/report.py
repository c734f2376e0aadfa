"""What a build found. It is stored in the engine, as JSON."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self, TypeVar

from graphkiln.errors import counted, listing
from graphkiln.signature import shape_text
from graphkiln.verify.findings import Finding
from graphkiln.verify.measures import Measure

T = TypeVar("T")


@dataclass(frozen=True)
class Layer:
    node: str
    op: str
    precision: str


@dataclass(frozen=True)
class Candidate:
    plan: str
    outcome: str
    ms: float | None = None


@dataclass(frozen=True)
class Report:
    precision: str = ""
    device: str = ""
    reference: str = ""
    verified_on: str = ""
    measures: list[Measure] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    forced: bool = False
    """Whether the build went on past a finding or a failed measure."""
    layers: list[Layer] = field(default_factory=list)
    calibrator: str | None = None
    candidates: list[Candidate] = field(default_factory=list)
    """What `auto` tried."""
    source_bytes: int = 0
    weight_bytes: int = 0
    timed_shapes: dict[str, list[int]] = field(default_factory=dict)
    engine_ms: float | None = None
    reference_ms: float | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def speed_up(self) -> float | None:
        return self.reference_ms / self.engine_ms if self.reference_ms and self.engine_ms else None

    def to_json(self) -> str:
        content = asdict(self) | {"speed_up": self.speed_up}
        content["measures"] = [asdict(each) | {"passed": each.passed} for each in self.measures]
        return json.dumps(content, indent=2)

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        content = json.loads(text)
        lists = {"measures": Measure, "findings": Finding, "layers": Layer, "candidates": Candidate}
        return _made(cls, content | {key: [_made(of, each) for each in content[key]] for key, of in lists.items()})

    def __str__(self) -> str:
        return "\n".join(f"{title:11}{text}" for title, text in self.rows())

    def rows(self) -> Iterator[tuple[str, str]]:
        from rich.filesize import decimal

        counts = Counter(layer.precision for layer in self.layers).most_common()
        mix = ", ".join(f"{count} in {precision}" for precision, count in counts)
        yield "Precision", f"{self.precision} on {self.device}" + (f"; of its layers, {mix}" if mix else "")
        for precision, _ in counts[1:]:
            yield "", f"{precision}: {listing((each.node for each in self.layers if each.precision == precision), 4)}"
        if self.calibrator:
            yield "", f"ranges by the {self.calibrator} calibrator"
        for number, each in enumerate(self.candidates):
            yield "" if number else "Tried", f"{each.plan}: {each.outcome}" + (f", {each.ms:.3g} ms" if each.ms else "")
        yield "Verified", f"against {self.reference}, on {self.verified_on}" if self.measures else "no"
        yield from (("" if each.passed else "  FAILED", str(each)) for each in self.measures)
        yield from (("  FINDING", str(each)) for each in self.findings)
        if self.forced:
            failures = [each for each in self.measures if not each.passed]
            yield "Forced", f"past {counted(self.findings, 'finding')} and {counted(failures, 'failed measure')}"
        yield "Size", f"{decimal(self.weight_bytes)} of weights, from a model of {decimal(self.source_bytes)}"
        if self.speed_up:
            shapes = ", ".join(map(shape_text, list(self.timed_shapes.values())[:3]))
            times = f"{self.engine_ms:.3g} ms a call on {shapes or 'no inputs'}, against {self.reference_ms:.3g} ms"
            yield "Speed", f"{times} for the reference on the CPU: {self.speed_up:.1f} times as fast"
        yield from (("Note", note) for note in self.notes)


def _made(kind: type[T], content: Mapping[str, Any]) -> T:
    """A later version may have written more members."""
    known = {each.name for each in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in content.items() if name in known})
