"""Inputs to run a model on: read from the forms that users have them in, a few at a time, or made up."""

from graphkiln.samples.sources import open_samples
from graphkiln.samples.stream import Arrays, Batch, Samples

__all__ = ["Arrays", "Batch", "Samples", "open_samples"]
