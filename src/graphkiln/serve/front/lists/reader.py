"""Reads the pieces of a list from both ends at once: this process from the first, and a second from the last.

This one answers other requests between its pieces, and never waits for the second. It takes what that has finished and
reads the rest itself, so a second that is slow, starting or dead costs only speed.
"""

import asyncio
import logging
from collections.abc import Sequence
from functools import cached_property

from graphkiln.runtime.cores import usable_cores
from graphkiln.serve.front.lists.piece import Piece, Text, length_of, read_piece
from graphkiln.serve.front.lists.second import SLOTS, SecondReader

log = logging.getLogger(__name__)

_FEWEST_PIECES = 3
_MAX_WAITING_BYTES = 128 << 20
_ROUND_PIECES = SLOTS * 4 // 3  # The second is offered three of every four.


class Reader:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._waiting_bytes = 0

    async def read(self, texts: Sequence[Text]) -> list[Piece | None]:
        size = sum(map(length_of, texts))
        # Past the limit, nothing else is done until these are read, so that bodies cannot pile up here.
        if len(texts) < _FEWEST_PIECES or self._waiting_bytes > _MAX_WAITING_BYTES:
            return [read_piece(b"".join(text)) for text in texts]
        self._waiting_bytes += size
        try:
            async with self._turn:
                rounds = (texts[start : start + _ROUND_PIECES] for start in range(0, len(texts), _ROUND_PIECES))
                return [piece for some in rounds for piece in await self._read_round(some)]
        finally:
            self._waiting_bytes -= size

    async def _read_round(self, texts: Sequence[Text]) -> list[Piece | None]:
        pieces: list[Piece | None] = []
        last: list[Piece] = []
        if second := self.second:
            second.offer(texts[::-1][: len(texts) * 3 // 4])
        while len(pieces) + len(last) < len(texts):
            pieces.append(read_piece(b"".join(texts[len(pieces)])))
            await asyncio.sleep(0)
            last += second.finished() if second else ()
        if second:
            second.offer([])
        return [*pieces, *reversed(last[: len(texts) - len(pieces)])]

    @cached_property
    def second(self) -> SecondReader | None:
        """It is started for the first list that is long enough, and ends when this process does."""
        try:
            return SecondReader() if usable_cores() > 1 else None
        except OSError as error:
            log.warning("A second reader of JSON cannot start, so large requests will take longer to parse: %s", error)
            return None
