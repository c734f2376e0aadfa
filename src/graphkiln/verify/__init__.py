"""Stage 7: show that a model is healthy, and that an engine still gives its answers."""

from graphkiln.verify.check import screen
from graphkiln.verify.findings import Diagnosis, Finding
from graphkiln.verify.measures import Thresholds
from graphkiln.verify.report import Report

__all__ = ["Diagnosis", "Finding", "Report", "Thresholds", "screen"]
