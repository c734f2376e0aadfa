"""A client that sends binary tensors puts the same JSON before them, time after time. Reading and checking it, and
writing the reply's, take longer than a small model's run, so they are done once."""

import functools
from itertools import accumulate
from typing import Any

import numpy as np

from graphkiln.serve.core.batching import Arrays
from graphkiln.serve.core.catalog import Servable
from graphkiln.serve.datatypes import pack
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.reply import Reply
from graphkiln.serve.kserve.http_bodies import Head, decode_head, encode_reply, is_binary, read_inputs
from graphkiln.serve.kserve.inference import Call

USUAL_HEAD_BYTES = 2 << 10


class Repeat:
    """The requests that differ only in the bytes of their numbers."""

    def __init__(self, frontend: Frontend, servable: Servable, head: Head, json_length: int, body_size: int) -> None:
        # No check looks at the values, so pages that are never touched stand in for them.
        given = read_inputs(frontend, head, np.empty(body_size - json_length, np.uint8).data)
        self.call, self._head = Call(frontend, servable, head.wanted, head.parameters), head
        offsets = accumulate((array.nbytes for array in given.values()), initial=json_length)
        starts = dict(zip(given, offsets, strict=False))
        checked = servable.interface.to_model(given)
        self._inputs = [(name, array.shape, array.dtype, starts[name]) for name, array in checked.items()]
        self._outputs: list[tuple[Any, ...]] | None = None
        """The shapes and types that `_opening` describes."""
        self._opening = Reply()

    def inputs(self, body: memoryview) -> Arrays:
        return {name: np.ndarray(shape, dtype, body, start) for name, shape, dtype, start in self._inputs}

    def reply(self, outputs: Arrays) -> Reply:
        arrays = [outputs[name] for name in self.call.names]
        if (described := [(array.shape, array.dtype) for array in arrays]) == self._outputs:
            return Reply(b"".join([self._opening.body, *map(pack, arrays)]), self._opening.headers)
        answers = self.call.answers(outputs)
        reply = encode_reply(self.call.servable, self._head, answers)
        if all(is_binary(each, self._head.all_binary) and not each.array.dtype.hasobject for each in answers):
            json_length = len(reply.body) - sum(array.nbytes for array in arrays)
            self._outputs, self._opening = described, reply._replace(body=reply.body[:json_length])
        return reply


@functools.lru_cache(256)
def recognise(frontend: Frontend, servable: Servable, text: bytes, body_size: int) -> Repeat | Head:
    """Or just what the JSON says, if the request is of another sort."""
    head = decode_head(memoryview(text))
    # Strings and bools are not used as they lie, and a region of shared memory can be registered anew.
    is_plain = all(isinstance(each.source, int) and each.dtype.kind not in "Ob" for each in head.inputs)
    if head.identifier or not is_plain or any("shared_memory_region" in given for _, given in head.wanted):
        return head
    return Repeat(frontend, servable, head, len(text), body_size)
