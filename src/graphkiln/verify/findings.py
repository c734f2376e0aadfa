"""What can be wrong with a model itself."""

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal[
    "all-zero",
    "constant",
    "dropout",
    "input-range",
    "moving-statistics",
    "non-finite",
    "row-mixing",
    "saturated",
    "training-batch-norm",
]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    node: str
    """The first TensorFlow node where things go wrong."""
    evidence: str
    mend: str
    certain: bool = False
    """Whether the model can be of no use to anyone: it ignores its inputs, or answers only NaN."""

    def __str__(self) -> str:
        return f"{self.kind} at {self.node!r}: {self.evidence} {self.mend}"


@dataclass(frozen=True)
class Diagnosis:
    basis: str
    """What the model was run on."""
    findings: list[Finding] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{each.kind} at {each.node!r}\n  {each.evidence}\n  {each.mend}\n" for each in self.findings]
        return "\n".join([*lines, f"{'Checked' if lines else 'Nothing was found wrong,'} on {self.basis}."])
