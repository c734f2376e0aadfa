"""Keep Python's garbage collector from walking a large graph again and again while it is being made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30


@contextmanager
def no_full_collections() -> Iterator[None]:
    """Young garbage is still collected. Where threads overlap, the first to come puts the setting back."""
    young, middle, old = gc.get_threshold()
    if old != _NEVER:
        gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:
            gc.set_threshold(young, middle, old)
