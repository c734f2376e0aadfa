"""A process that reads pieces. Texts and values pass through shared memory, and notes about them through a socket."""

import logging
import mmap
import os
import select
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

import numpy as np

from graphkiln.serve import process
from graphkiln.serve.front.lists.piece import PIECE_BYTES, Piece, Text, length_of, read_piece

log = logging.getLogger(__name__)

SLOTS = 24

_TEXT_BYTES = 2 * PIECE_BYTES
_SLOT_BYTES = 6 * _TEXT_BYTES  # Two bytes of text give at most eight of values, and two of punctuation.
_OFFER = struct.Struct(f"<Q{SLOTS}I")  # round, and the length of the text in each slot
_DONE = struct.Struct("<QIcII")  # round, slot, the values' type, and the bytes of values and of punctuation


class SecondReader:
    """No method blocks."""

    def __init__(self) -> None:
        self._round, self._has_ended = 0, False
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs, os.fdopen(os.memfd_create("graphkiln"), "r+b") as shared:
            shared.truncate(SLOTS * _SLOT_BYTES)
            self._memory = mmap.mmap(shared.fileno(), 0)
            self.process = process.start_module(__name__, theirs.fileno(), shared.fileno())

    def offer(self, texts: Sequence[Text]) -> None:
        """Have it read these in order, in place of any that it was given before."""
        self._round += 1
        lengths = list(takewhile(lambda length: length <= _TEXT_BYTES, map(length_of, texts)))
        for slot, text in enumerate(texts[: len(lengths)]):
            self._memory.seek(slot * _SLOT_BYTES)
            for part in text:
                self._memory.write(part)
        with suppress(OSError):
            self._socket.send(_OFFER.pack(self._round, *lengths, *[0] * (SLOTS - len(lengths))))

    def finished(self) -> Iterator[Piece]:
        """Those that it has read since the last call. It goes no further than a text that is not valid."""
        with suppress(OSError):  # There are no more for now.
            while note := self._socket.recv(_DONE.size):
                its_round, slot, kind, size, length = _DONE.unpack(note)
                if its_round == self._round:
                    self._memory.seek(slot * _SLOT_BYTES + _TEXT_BYTES)
                    yield Piece(np.frombuffer(self._memory.read(size), kind), self._memory.read(length))
            if not self._has_ended:
                self._has_ended = True
                log.warning("The second reader of JSON has ended, so large requests will take longer to parse.")


def _work(connection: socket.socket, memory: mmap.mmap) -> None:
    """A text may be overwritten while it is read. Its round is then over, and what comes of it is ignored."""
    news = select.poll()
    news.register(connection, select.POLLIN)
    while offer := connection.recv(_OFFER.size):
        its_round, *lengths = _OFFER.unpack(offer)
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
