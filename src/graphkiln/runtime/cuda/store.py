"""Compiled kernels and tuning results, each under a digest of what it is for. Any that is missing is made again."""

import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path


class Store:
    """A saved engine's entries stay in memory, so that one engine's file never decides what another runs."""

    def __init__(self) -> None:
        self._folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "graphkiln" / "kernels"
        self._entries: dict[str, bytes] = {}
        self._in_use: set[str] = set()

    def adopt(self, entries: Mapping[str, bytes]) -> None:
        self._entries |= entries

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            return self._entries.get(key) or (self._folder / key).read_bytes()
        return None

    def put(self, key: str, content: bytes) -> None:
        partial = self._folder / f"{key}.{secrets.token_hex(4)}.partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            partial.replace(self._folder / key)
        except OSError:  # a read-only or full disk costs time at the next start, and no more
            self._entries[key] = content
            with suppress(OSError):
                partial.unlink()

    def mark_in_use(self, keys: Iterable[str]) -> None:
        self._in_use.update(keys)

    def in_use(self) -> dict[str, bytes]:
        """What a saved engine needs in order to start with no compiler and no tuning."""
        return {key: content for key in sorted(self._in_use) if (content := self.get(key))}
