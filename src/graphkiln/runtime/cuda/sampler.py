"""Crop and resize a batch of pictures of any sizes with one kernel, from the block that `pictures.reading` fills."""

import math
from typing import Any

import numpy as np
import torch

from graphkiln.errors import DeviceError
from graphkiln.runtime.cuda.device.compiler import Kernel
from graphkiln.runtime.cuda.device.interface import Device, Placed, Replay, Step
from graphkiln.runtime.cuda.kernels.tactic import Call, Launch, LibraryCall, ceil_div
from graphkiln.runtime.cuda.views import View
from graphkiln.runtime.pictures.reading import taps_bytes
from graphkiln.runtime.pictures.tracing import OUTSIDE, Sampling

_TILE = 1024

# The blends are in TensorFlow's order, and are not contracted, so the results have its bits.
_SOURCE = """
@jit
def level(levels, channel, first, row, column):
    inside = (row >= 0) & (column >= 0)
    stored = tl.load(first + row + column, inside, 0).to(tl.int32)
    return tl.load(levels + tl.where(inside, stored, {outside}) * {channels} + channel)

@jit
def sample_kernel(head, words, pixels, levels, result):
    row = tl.program_id(0) // {tiles}
    i = tl.program_id(0) % {tiles} * {tile} + tl.arange(0, {tile})
    at = tl.minimum(i, {size} - 1)
    y = at // ({width} * {channels})
    x = {height} + at // {channels} % {width}
    channel = at % {channels}
    picture = tl.minimum(row, tl.load(head) - 1)
    start = tl.load(head + 1 + 2 * picture)
    line = tl.load(head + 2 + 2 * picture).to(tl.int32)
    taps = words + start // 4
    first = pixels + start + {taps_bytes} + channel
    upper = tl.load(taps + y) * line
    lower = tl.load(taps + {lines} + y) * line
    left = tl.load(taps + x) * {channels}
    right = tl.load(taps + {lines} + x) * {channels}
    down = tl.load(taps + 2 * {lines} + y).to(tl.float32, bitcast=True)
    across = tl.load(taps + 2 * {lines} + x).to(tl.float32, bitcast=True)
    top = level(levels, channel, first, upper, left)
    top += (level(levels, channel, first, upper, right) - top) * across
    bottom = level(levels, channel, first, lower, left)
    bottom += (level(levels, channel, first, lower, right) - bottom) * across
    tl.store(result + row.to(tl.int64) * {size} + i, top + (bottom - top) * down, i < {size})
"""


class Sampler:
    """Rows of the result past the last picture repeat it."""

    def __init__(self, sampling: Sampling, device: Device) -> None:
        self._sampling, self._device = sampling, device
        self._levels = device.upload(np.ascontiguousarray(sampling.levels).reshape(-1).view(np.uint8))
        self._tiles = ceil_div(math.prod(sampling.shape), _TILE)
        self.kernels = [self._kernel()] if device.target.own_kernels else []
        for reason in device.load(self.kernels).values():
            raise DeviceError(f"The kernel that resizes pictures does not compile: {reason}")

    def record(self, block: torch.Tensor, result: Placed) -> Replay:
        kinds = map(np.dtype, (np.int64, np.int32, np.uint8))
        arguments = [Placed(View.allocate(kind, [len(block) // kind.itemsize]), block, 0) for kind in kinds]
        arguments += [
            Placed(View.allocate(np.dtype(np.float32), [self._sampling.levels.size]), self._levels, 0),
            result,
        ]
        views = tuple(each.view for each in arguments)
        call: Call = LibraryCall(self._in_pytorch, views)
        if self.kernels:
            call = Launch(self.kernels[0], (result.view.shape[0] * self._tiles, 1), views, is_small=False)
        return self._device.record([Step(call, arguments, [])])

    def _kernel(self) -> Kernel:
        height, width, channels = shape = self._sampling.shape
        sizes = {"height": height, "width": width, "channels": channels, "size": math.prod(shape), "tile": _TILE}
        sizes |= {"tiles": self._tiles, "lines": height + width, "taps_bytes": taps_bytes(self._sampling)}
        source = _SOURCE.format(**sizes, outside=OUTSIDE)
        types, capability = ("*i64", "*i32", "*u8", "*fp32", "*fp32"), self._device.target.capability
        return Kernel("sample_kernel", source, types, (True,) * 5, 4, 1, capability, contracts=False)

    def _in_pytorch(self, head: Any, words: Any, pixels: Any, levels: Any, result: Any) -> None:
        def read(tensor: Any, places: Any) -> Any:
            """The first call, before the capture, is on memory with anything in it."""
            return tensor[places.clamp(0, len(tensor) - 1)]

        def steps(count: int) -> Any:
            return torch.arange(count, device=result.device)

        count, height, width, channels = result.shape
        picture = torch.minimum(steps(count), head[:1] - 1)[:, None]
        start, line = read(head, 1 + 2 * picture), read(head, 2 + 2 * picture)
        *ends, shares = read(words, start // 4 + steps(3 * (height + width))).chunk(3, dim=1)
        first = (start + taps_bytes(self._sampling))[:, :, None, None] + steps(channels)
        rows = [(end[:, :height] * line)[:, :, None, None] for end in ends]
        columns = [end[:, None, height:, None] * channels for end in ends]
        down, across = shares.contiguous().view(torch.float32).split([height, width], dim=1)

        def level(row: Any, column: Any) -> Any:
            stored = torch.where((row >= 0) & (column >= 0), read(pixels, first + row + column).long(), OUTSIDE)
            return levels[stored * channels + steps(channels)]

        def blended(row: Any) -> Any:
            left, right = (level(row, column) for column in columns)
            return left + (right - left) * across[:, None, :, None]

        top, bottom = map(blended, rows)
        torch.add(top, (bottom - top) * down[:, :, None, None], out=result)
