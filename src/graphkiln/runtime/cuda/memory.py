"""The memory that an engine's programs share: its weights, one arena, and what their copies pass through."""

import hashlib
import threading
import weakref
from collections.abc import Hashable, Iterable

import numpy as np
import torch

from graphkiln.runtime.cuda.device.interface import Device
from graphkiln.runtime.cuda.kernels.tactic import COUNTERS, Tactic, power_of_two
from graphkiln.runtime.cuda.sampler import Sampler
from graphkiln.runtime.cuda.views import Buffer, View
from graphkiln.runtime.pictures.reading import Pictures
from graphkiln.runtime.pictures.tracing import Sampling
from graphkiln.runtime.pool import Pool


class Memory:
    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._arena = device.allocate(0)
        self._blocks: weakref.WeakValueDictionary[bytes, torch.Tensor] = weakref.WeakValueDictionary()
        self._digests: dict[Hashable, bytes] = {}
        self.staging = Pool(device.pinned)
        self._samplers: dict[Sampling, Sampler] = {}
        self._pixels: dict[int, torch.Tensor] = {}

    def arena(self, nbytes: int) -> torch.Tensor:
        """When it must grow, the programs that have the smaller one keep it."""
        with self._lock:
            if len(self._arena) < nbytes:
                self._arena = self._device.allocate(nbytes)
            return self._arena

    def sampler(self, sampling: Sampling) -> Sampler:
        if sampling not in self._samplers:
            self._samplers[sampling] = Sampler(sampling, self._device)
        return self._samplers[sampling]

    def block_for(self, pictures: Pictures, index: int) -> torch.Tensor:
        """For the input with that `index`. It grows as the arena does."""
        with self._lock:
            if index not in self._pixels or len(self._pixels[index]) < len(pictures.block):
                self._pixels[index] = self._device.allocate(power_of_two(len(pictures.block)))
            return self._pixels[index]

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
