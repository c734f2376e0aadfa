"""Data that TensorFlow refuses at run time, and ONNX would quietly accept.

ONNX has no way to fail on purpose, but every back end refuses an index that is out of range. So each fault has an
index of its own, far outside any tensor, and the back end's complaint about that index is turned back into words.
"""

import re
from enum import Enum

_FIRST_INDEX = -(2**63)


class Fault(Enum):
    """Engines hold the places of these, so new ones go at the end."""

    NEGATIVE_INDEX = "an index is negative"
    INDEX_OUT_OF_RANGE = "an index is out of range"
    NEGATIVE_PADDING = "its paddings are negative"
    PADDING_TOO_WIDE = "its paddings are negative, or wider than its input"
    SLICE_OUT_OF_RANGE = "the slice reaches outside its input"
    RANGE_BACKWARDS = "its step does not lead to its limit"
    UNSORTED_SEGMENTS = "its segment ids are negative or not in order"
    SHAPE_MISMATCH = "the shapes of its inputs do not fit"
    UNEXPECTED_SHAPE = "its input does not have the shape that it states"
    NOT_A_PERMUTATION = "its input is not a permutation"
    NEGATIVE_SIZE = "a size is negative"
    WRITTEN_TWICE = "an element of its TensorArray is written twice"
    NOT_POSITIVE = "a scale or a length is not positive"
    BAD_RANGE = "its range is upside down"
    RANGE_WITHOUT_ZERO = "its quantised range does not hold zero"
    WINDOW_TOO_WIDE = "its input is smaller than its window"

    @property
    def index(self) -> int:
        return _FIRST_INDEX + list(Fault).index(self)


def fault_in(complaint: str) -> str | None:
    """The fault whose index a back end's message names."""
    numbers = set(map(int, re.findall(r"-\d{19}", complaint)))
    return next((fault.value for fault in Fault if fault.index in numbers), None)
