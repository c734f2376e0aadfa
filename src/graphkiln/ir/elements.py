"""What is known of a list of tensors before run time. To the graph, a list is an opaque scalar, typed as a string."""

from dataclasses import dataclass, replace

import numpy as np
from onnx_ir import Value

from graphkiln.signature import Shape

_ELEMENTS = "elements"


@dataclass(frozen=True)
class Elements:
    dtype: np.dtype
    declared: Value | None = None
    """The shape that the list was made for, with -1 for a free size."""
    written: frozenset[Shape | None] = frozenset()
    """The shapes of all that has been put in it."""
    grows: bool = False
    """Whether a write past its end makes it longer."""
    write_once: bool = False
    is_blank: bool = False
    """Whether nothing has been written yet."""
    length: Value | None = None
    stacked: Value | None = None
    """The list as one tensor. With this and `length`, the list itself is often left unused, and so is never made."""

    def vague(self) -> "Elements":
        """What still holds after any number of writes."""
        return replace(self, is_blank=False, length=None, stacked=None)


def elements_of(value: Value) -> Elements | None:
    return value.meta.get(_ELEMENTS)


def with_elements(value: Value, elements: Elements | None) -> Value:
    if elements is not None:
        value.meta[_ELEMENTS] = elements
    return value


def either(first: Elements | None, second: Elements | None) -> Elements | None:
    """What holds of a list that may be one or the other."""
    if first is None or second is None:
        return None
    declared = first.declared if first.declared is second.declared else None
    return replace(first.vague(), declared=declared, written=first.written | second.written)
