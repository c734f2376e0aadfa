"""Everything that an engine is made from, in the form that is saved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from graphkiln.ir import Model
from graphkiln.precision import Calibration
from graphkiln.signature import ShapeRange
from graphkiln.verify import Report


@dataclass(frozen=True)
class Recipe:
    model: Model
    """Rewritten, and in its precision."""
    precision: str
    source_kind: str
    ranges: Mapping[str, ShapeRange] = field(default_factory=dict)
    """The input shapes to have kernels ready for."""
    kernels: Mapping[str, bytes] = field(default_factory=dict)
    """Compiled kernels and tuning results, by a digest of what they are for. Any that is missing is made again."""
    changes: Sequence[str] = ()
    """How the model differs from the graph that was saved, in sentences."""
    report: Report | None = None
    """None for a model that was only loaded."""
    calibration: Calibration | None = None
