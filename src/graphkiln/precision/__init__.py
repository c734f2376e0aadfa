"""Stage 5: choose the type that each node computes in. The graph then says it all, through its casts and Q/DQ pairs."""

from graphkiln.precision.calibration import Calibration
from graphkiln.precision.scheme import EIGHT_BIT, PRECISIONS, Scheme, check_precision

__all__ = ["EIGHT_BIT", "PRECISIONS", "Calibration", "Scheme", "check_precision"]
