"""Reads the pieces of a list from both ends at once: this process from the first, and another from the last.

This one never waits. It takes what the other has finished and reads the rest itself, so another that is slow, starting
or dead costs only speed. Texts and values pass through shared memory, and notes about them through a socket.
"""

import functools
import logging
import mmap
import os
import select
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from graphkiln.runtime.cores import usable_cores
from graphkiln.serve import process
from graphkiln.serve.front.lists.piece import PIECE_BYTES, Piece, read_piece

log = logging.getLogger(__name__)

_FEWEST_PIECES = 3
_SLOTS = 16
_TEXT_BYTES = 2 * PIECE_BYTES
_SLOT_BYTES = 6 * _TEXT_BYTES  # Two bytes of text give at most eight of values, and two of punctuation.
_TASK = struct.Struct(f"<Q{_SLOTS}I")  # round, and the length of the text in each slot
_DONE = struct.Struct("<QIcII")  # round, slot, the values' type, and the bytes of values and of punctuation

Text = Sequence[bytes | memoryview]
"""In parts, which are joined only where they are read."""


def read_pieces(texts: Sequence[Text]) -> Iterator[Piece | None]:
    """Only one thread may call it."""
    for start in range(0, len(texts), 2 * _SLOTS):
        some = texts[start : start + 2 * _SLOTS]
        is_shared = len(some) >= _FEWEST_PIECES and max(map(_length, some)) <= _TEXT_BYTES and usable_cores() > 1
        yield from second.read(some) if is_shared and (second := _second_reader()) else map(_read_here, some)


def _length(text: Text) -> int:
    return sum(map(len, text))


def _read_here(text: Text) -> Piece | None:
    return read_piece(b"".join(text))


class SecondReader:
    def __init__(self) -> None:
        self._round, self._has_ended = 0, False
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs, os.fdopen(os.memfd_create("graphkiln"), "r+b") as shared:
            shared.truncate(_SLOTS * _SLOT_BYTES)
            self._memory = mmap.mmap(shared.fileno(), 0)
            self.process = process.start_module(__name__, theirs.fileno(), shared.fileno())

    def read(self, texts: Sequence[Text]) -> list[Piece | None]:
        self._offer(texts[::-1][: len(texts) // 2])
        pieces: list[Piece | None] = []
        finished: dict[int, Piece] = {}
        for slot, text in zip(reversed(range(len(texts))), texts, strict=True):
            if slot < len(texts) // 2:
                finished.update(self._collect())
            pieces.append(finished.get(slot) or _read_here(text))
        self._offer([])  # which ends its work on these
        return pieces

    def _offer(self, texts: Sequence[Text]) -> None:
        self._round += 1
        for slot, text in enumerate(texts):
            self._memory.seek(slot * _SLOT_BYTES)
            for part in text:
                self._memory.write(part)
        with suppress(OSError):
            self._socket.send(_TASK.pack(self._round, *map(_length, texts), *[0] * (_SLOTS - len(texts))))

    def _collect(self) -> Iterator[tuple[int, Piece]]:
        with suppress(OSError):  # There are no more for now.
            while note := self._socket.recv(_DONE.size):
                its_round, slot, kind, size, length = _DONE.unpack(note)
                if its_round == self._round:
                    self._memory.seek(slot * _SLOT_BYTES + _TEXT_BYTES)
                    yield slot, Piece(np.frombuffer(self._memory.read(size), kind), self._memory.read(length))
            if not self._has_ended:
                self._has_ended = True
                log.warning("The second reader of JSON has ended, so large requests will take longer to parse.")


@functools.cache
def _second_reader() -> SecondReader | None:
    try:
        return SecondReader()
    except OSError as error:
        log.warning("A second reader of JSON cannot start, so large requests will take longer to parse: %s", error)
        return None


def _work(connection: socket.socket, memory: mmap.mmap) -> None:
    """A text may be overwritten while it is read. Its round is then over, and what comes of it is ignored."""
    news = select.poll()
    news.register(connection, select.POLLIN)
    while task := connection.recv(_TASK.size):
        its_round, *lengths = _TASK.unpack(task)
        for slot, length in enumerate(lengths):
            start = slot * _SLOT_BYTES
            if not length or news.poll(0) or not (piece := read_piece(memory[start : start + length])):
                break
            values, punctuation = piece
            memory.seek(start + _TEXT_BYTES)
            memory.write(values.data)
            memory.write(punctuation)
            connection.send(_DONE.pack(its_round, slot, values.dtype.char.encode(), values.nbytes, len(punctuation)))


if __name__ == "__main__":
    process.leave_stopping_to_parent()
    process.keep_freed_memory()
    with suppress(ConnectionError):
        _work(socket.socket(fileno=int(sys.argv[1])), mmap.mmap(int(sys.argv[2]), 0))
