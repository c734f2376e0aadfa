"""Variables in a V1 checkpoint: one table for each shard, whose records hold the values themselves."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.formats.pieces import Box, assemble, reading, stored_box, wanted_box
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.table import read_table
from graphkiln.formats.tensors import TfType, decode_full_shape, listed_values


@dataclass
class _Variable:
    shape: tuple[int, ...] = ()
    pieces: dict[Box, Callable[[], np.ndarray]] = field(default_factory=dict)


class SliceTables:
    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def __contains__(self, key: str) -> bool:
        return key in self._variables

    def shape_of(self, key: str) -> tuple[int, ...]:
        if key not in self:
            with reading(self.files[0]):
                raise ModelError(f"it has no variable {key!r}")
        return self._variables[key].shape

    def read(self, key: str, part: str = "") -> np.ndarray:
        shape = self.shape_of(key)
        with reading(self.files[0]):
            return assemble(key, wanted_box(key, part, shape), self._variables[key].pieces)

    @cached_property
    def _variables(self) -> dict[str, _Variable]:
        variables: dict[str, _Variable] = defaultdict(_Variable)
        for path in self.files:
            with reading(path):
                _read_shard(path, variables)
        return dict(variables)


def _read_shard(path: Path, variables: dict[str, _Variable]) -> None:
    table = read_table(path.read_bytes())
    described = {each.name: each for each in pb.SavedTensorSlices.FromString(table.pop(b"", b"")).meta.tensor}
    while table:
        piece = pb.SavedTensorSlices.FromString(table.popitem()[1]).data
        if piece.name not in described:
            raise ModelError(f"it does not describe its variable {piece.name!r}")
        description, variable = described[piece.name], variables[piece.name]
        shape = decode_full_shape(description.shape)
        if variable.pieces and shape != variable.shape:
            raise ModelError(f"it gives {piece.name!r} another shape than the other shards do")
        variable.shape = shape
        read = partial(listed_values, piece.data, TfType.numbered(description.type))
        variable.pieces[stored_box(piece.slice, shape)] = read
