"""Show how far a long step has come: as a bar on a terminal, and elsewhere as a line now and then."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_PATIENCE = 10  # seconds

log = logging.getLogger(__name__)


def shown(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import track

        yield from track(items, escape(label), total, console=Console(stderr=True), transient=True)
        return
    told = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - told > _PATIENCE:
            log.info("%s: %d of %d", label, done, total)
            told = time.monotonic()
