"""Find each variable's value in the checkpoint."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.formats.pieces import Checkpoint
from graphkiln.formats.source import Source
from graphkiln.formats.tensors import TfType
from graphkiln.signature import TensorSpec, shape_text, type_name
from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import Node, Ref
from graphkiln.tfgraph.tracing import COPY_OPS, behind, node_of, variable_behind

AVERAGE_SUFFIX = "/ExponentialMovingAverage"

_RESTORE_OPS = ("Restore", "RestoreSlice", "RestoreV2")


class Place(NamedTuple):
    """The arguments of `Checkpoint.read`."""

    key: str
    part: str = ""


class SavedValues:
    """Names need not match keys, and in TensorFlow 2 they never do. The graph's own restore op pairs the two in
    every version, so this follows what it would do. A graph with no restore op, as in a Hub module, goes by name.
    """

    def __init__(self, graph: FlatGraph, source: Source) -> None:
        self._graph, self._checkpoint = graph, source.variables
        self._restore_op = source.meta_graph.saver_def.restore_op_name

    def __contains__(self, variable: str) -> bool:
        return self._place(self._graph[variable]) is not None

    def read(self, variable: str) -> np.ndarray:
        node = self._graph[variable]
        place = self._place(node)
        assert place and self._checkpoint
        value = self._checkpoint.read(place.key, place.part)
        element, shape = node.attrs.get("dtype"), node.attrs.get("shape") or None  # () once stood for any shape
        if variable in self._restored[1] and shape and None not in shape and value.size == np.prod(shape):
            value = value.reshape(shape)
        dtype = element.numpy if isinstance(element, TfType) else value.dtype
        if value.dtype != dtype or not TensorSpec(dtype, shape).admits(value.shape):
            raise ModelError(
                f"The checkpoint does not belong to this graph: the variable {variable!r} is {type_name(dtype)} "
                f"{shape_text(shape)}, but its saved value is {TensorSpec(value.dtype, value.shape)}."
            )
        return value

    def place_of(self, ref: Ref) -> Place | None:
        """Where `ref` is read from, if a restore op gives it."""
        ref, restore = behind(self._graph, ref, COPY_OPS | {"Reshape"})
        if restore.op not in _RESTORE_OPS:
            return None
        lists = [behind(self._graph, each)[1].attrs.get("value") for each in restore.inputs[1:3]]
        texts = [each.flat[ref.port] for each in lists if isinstance(each, np.ndarray) and ref.port < each.size]
        if not texts or len(texts) != len(lists) or not all(isinstance(text, bytes) for text in texts):
            return None
        return Place(*(text.decode(errors="replace") for text in texts))

    def _place(self, variable: Node) -> Place | None:
        if self._checkpoint is None:
            return None
        if self._restore_op:
            return self._restored[0].get(shared_identity(variable))
        place = self._named_place(variable) if self._checkpoint.files else None
        return place if place and place.key in self._checkpoint else None

    @cached_property
    def _restored(self) -> tuple[dict[str, Place], set[str]]:
        """The place of each variable, and the names of those that the restore op reshapes."""
        places, reshaped = {}, set()
        for node in self._graph.needed([Ref.parse(self._restore_op)] if self._restore_op else []):
            if node.op in ("Assign", "AssignVariableOp") and len(node.inputs) == 2:
                variable, place = variable_behind(self._graph, node.inputs[0]), self.place_of(node.inputs[1])
                if variable and place:
                    places[shared_identity(variable)] = place
                    if original := self._original_of(variable):
                        places.setdefault(shared_identity(original), place)
                    if behind(self._graph, node.inputs[1])[1].op == "Reshape":
                        reshaped.add(variable.name)
        return places, reshaped

    def _original_of(self, variable: Node) -> Node | None:
        """`tf.saved_model.save` restores a copy of each Keras 3 variable, and the signatures read the original."""
        read = f"{variable.name}/Initializer/ReadVariableOp"
        original = variable_behind(self._graph, Ref(read)) if read in self._graph.definitions else None
        return original if original and f"{original.name}/Assign" not in self._graph.definitions else None

    def _named_place(self, variable: Node) -> Place:
        """`NAME/part_0` and its siblings are one saved variable, cut along the axis where their shapes fall short."""
        assert self._checkpoint
        match = re.fullmatch(r"(.*)/part_(\d{1,6})", variable.name)
        if not match or variable.name in self._checkpoint or match[1] not in self._checkpoint:
            return Place(variable.name)
        whole = self._checkpoint.shape_of(match[1])
        names = (f"{match[1]}/part_{index}" for index in range(int(match[2]) + 1))
        *earlier, own = shapes = [node_of(self._graph, Ref(name)).attrs.get("shape", "") for name in names]
        if any(not isinstance(shape, tuple) or len(shape) != len(whole) or None in shape for shape in shapes):
            return Place(variable.name)
        extents = (
            "-" if size == whole[axis] else f"{sum(shape[axis] for shape in earlier)},{size}"
            for axis, size in enumerate(own)
        )
        return Place(match[1], " ".join([*map(str, whole), ":".join(extents)]))


def shared_identity(variable: Node) -> str:
    """Nodes that share a name are one variable, or one table."""
    shared = str(variable.attrs.get("shared_name") or "")
    return variable.name if not shared or shared.startswith(_ANONYMOUS) else shared


_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # the shared name that stands for none


@dataclass
class Averages:
    """A checkpoint that notes which of the weights read from it have moving averages, and may give those instead."""

    checkpoint: Checkpoint
    use: bool
    found: set[str] = field(default_factory=set)

    @property
    def files(self) -> list[Path]:
        return self.checkpoint.files

    def __contains__(self, key: str) -> bool:
        return key in self.checkpoint

    def shape_of(self, key: str) -> tuple[int, ...]:
        return self.checkpoint.shape_of(key)

    def read(self, key: str, part: str = "") -> np.ndarray:
        if key + AVERAGE_SUFFIX in self.checkpoint:
            self.found.add(key)
            key += AVERAGE_SUFFIX if self.use else ""
        return self.checkpoint.read(key, part)
