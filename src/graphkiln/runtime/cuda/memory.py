"""The device memory that an engine's programs share: its weights, and one arena."""

import hashlib
import threading
import weakref
from collections.abc import Hashable, Iterable

import numpy as np
import torch

from graphkiln.runtime.cuda.device.interface import Device
from graphkiln.runtime.cuda.kernels.tactic import COUNTERS, Tactic
from graphkiln.runtime.cuda.views import Buffer, View


class Memory:
    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._arena = device.allocate(0)
        self._blocks: weakref.WeakValueDictionary[bytes, torch.Tensor] = weakref.WeakValueDictionary()
        self._digests: dict[Hashable, bytes] = {}

    def arena(self, nbytes: int) -> torch.Tensor:
        """When it must grow, the programs that have the smaller one keep it."""
        with self._lock:
            if len(self._arena) < nbytes:
                self._arena = self._device.allocate(nbytes)
            return self._arena

    def counters(self, groups: int) -> torch.Tensor:
        return self._device.upload(np.zeros(groups * COUNTERS.nbytes, np.uint8))

    def constants(self, tactics: Iterable[Tactic]) -> dict[Buffer, torch.Tensor]:
        """Each shape lays out the weights for itself, and most come to the same bytes."""
        arguments = (each for tactic in tactics for call in tactic.calls for each in call.arguments)
        buffers = {each.buffer for each in arguments if isinstance(each, View) and each.buffer.content is not None}
        with self._lock:
            return {buffer: self._uploaded(buffer) for buffer in buffers}

    def _uploaded(self, buffer: Buffer) -> torch.Tensor:
        """An array that lives on in the graph is known by its address, which spares reading it again."""
        array = owner = np.asarray(buffer.content)
        place = array.ctypes.data, array.shape, array.strides, array.dtype
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if place in self._digests and (block := self._blocks.get(self._digests[place])) is not None:
            return block
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self._digests[place] = digest = hashlib.sha256(content.data).digest()
        weakref.finalize(owner, self._digests.pop, place, None)
        if (block := self._blocks.get(digest)) is None:
            self._blocks[digest] = block = self._device.upload(content)
        return block
