"""What both versions of the checkpoint format share: a variable may be stored, and asked for, in pieces."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from google.protobuf.message import DecodeError

from graphkiln.errors import ModelError

Box = tuple[range, ...]
"""A block of a tensor, by the indices that it covers along each axis."""


class Checkpoint(Protocol):
    """Reads one variable at a time, so that optimiser state and other unused ones cost little."""

    @property
    def files(self) -> list[Path]: ...

    def __contains__(self, key: str) -> bool: ...

    def shape_of(self, key: str) -> tuple[int, ...]: ...

    def read(self, key: str, part: str = "") -> np.ndarray:
        """`part` is as the restore ops write it: `10 4 0,5:-` is the first five rows of a 10 by 4 tensor."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"Cannot read the model's variables from {path}: {error.strerror}.") from None
    except DecodeError:
        raise ModelError(f"Cannot read the model's variables from {path}: a record in it is damaged.") from None
    except ModelError as error:
        raise type(error)(f"Cannot read the model's variables from {path}: {error}.") from None


def stored_box(proto: Any, shape: Sequence[int]) -> Box:
    """From a TensorSliceProto."""
    return _box([(each.start, each.length) if each.HasField("length") else None for each in proto.extent], shape)


def wanted_box(key: str, part: str, shape: Sequence[int]) -> Box:
    if not part:
        return tuple(map(range, shape))
    *sizes, extents = part.split(" ")
    if sizes != list(map(str, shape)):
        raise ModelError(f"{key!r} has the shape {list(shape)}, but the graph asks for the part {part!r}")
    matches = [re.fullmatch(r"-|(\d{1,18}),(\d{1,18})", extent) for extent in extents.split(":")]
    return _box([(int(match[1]), int(match[2])) if match[1] else None for match in matches if match], shape)


def _box(extents: Sequence[tuple[int, int] | None], shape: Sequence[int]) -> Box:
    """None is the whole of an axis."""
    if len(extents) == len(shape):
        bounds = [extent or (0, size) for extent, size in zip(extents, shape, strict=True)]
        if all(0 <= start <= start + length <= size for (start, length), size in zip(bounds, shape, strict=True)):
            return tuple(range(start, start + length) for start, length in bounds)
    raise ModelError(f"a part of a variable does not lie within its shape, {list(shape)}")


def assemble(key: str, wanted: Box, pieces: dict[Box, Callable[[], np.ndarray]]) -> np.ndarray:
    """The block `wanted`, from the stored pieces that overlap it. Each is read by calling it."""
    if wanted in pieces:
        return _read_piece(key, wanted, pieces[wanted])
    overlaps = {box: tuple(map(_overlap, box, wanted)) for box in pieces}
    overlaps = {box: overlap for box, overlap in overlaps.items() if all(overlap)}
    if not overlaps or sum(math.prod(map(len, each)) for each in overlaps.values()) != math.prod(map(len, wanted)):
        raise ModelError(f"some parts of {key!r} are missing")
    arrays = {box: _read_piece(key, box, pieces[box]) for box in overlaps}
    whole = np.zeros(tuple(map(len, wanted)), next(iter(arrays.values())).dtype)
    for box, overlap in overlaps.items():
        whole[_within(wanted, overlap)] = arrays.pop(box)[_within(box, overlap)]
    return whole


def _read_piece(key: str, box: Box, read: Callable[[], np.ndarray]) -> np.ndarray:
    array, shape = read(), tuple(map(len, box))
    if array.size != math.prod(shape):
        raise ModelError(f"the size of {key!r} does not fit its shape")
    return array.reshape(shape)


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _within(outer: Box, inner: Box) -> tuple[slice, ...]:
    return tuple(slice(b.start - a.start, b.stop - a.start) for a, b in zip(outer, inner, strict=True))
