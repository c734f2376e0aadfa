"""A model that is ready to run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.engine import file
from graphkiln.engine.recipe import Recipe
from graphkiln.engine.signatures import DEFAULT_SIGNATURE, SignatureFunction
from graphkiln.errors import InputError, ModelError, listing
from graphkiln.ir import Model
from graphkiln.precision import Calibration
from graphkiln.runtime.backend import preparing
from graphkiln.runtime.buckets import buckets_between
from graphkiln.runtime.devices import open_accelerator
from graphkiln.runtime.executor import Executor
from graphkiln.runtime.pictures.batching import from_pixels
from graphkiln.runtime.pictures.reading import blank_file
from graphkiln.runtime.rows import takes_any_batch
from graphkiln.signature import STRING, ShapeRange, TensorSpec, shape_text
from graphkiln.verify import Report


class Engine:
    """Get one from `graphkiln.load` or `graphkiln.build`. Any number of threads may share it."""

    def __init__(self, recipe: Recipe, device: str) -> None:
        self._recipe = recipe
        self._signature = recipe.model.signature
        self.accelerator = open_accelerator(device, recipe.precision)
        if self.accelerator:
            self.accelerator.adopt(recipe.kernels)
        self.executor = Executor(recipe.model.graph, self.accelerator)

    def __repr__(self) -> str:
        sides = (", ".join(f"{name!r}: {spec}" for name, spec in side.items()) for side in (self.inputs, self.outputs))
        return "<Engine {} {}: ({}) -> ({})>".format(self.device, self.precision, *sides)

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return self._signature.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return self._signature.outputs

    @property
    def signatures(self) -> Mapping[str, SignatureFunction]:
        """For scripts that were written for `tf.saved_model.load`."""
        return {DEFAULT_SIGNATURE: SignatureFunction(self)}

    @property
    def ranges(self) -> Mapping[str, ShapeRange]:
        """The input shapes that it was built for. Others run too."""
        return self._recipe.ranges

    @property
    def device(self) -> str:
        return self.accelerator.name if self.accelerator else "cpu"

    @property
    def precision(self) -> str:
        """The one in use, and so never "auto"."""
        if self._recipe.precision not in ("auto", "tf32"):
            return self._recipe.precision
        return "tf32" if self.accelerator and self.accelerator.uses_tf32 else "fp32"

    @property
    def source_kind(self) -> str:
        return self._recipe.source_kind

    @property
    def changes(self) -> Sequence[str]:
        """What was done to the saved graph to make it one for inference, in sentences."""
        return self._recipe.changes

    @property
    def model(self) -> Model:
        """The graph that it runs."""
        return self._recipe.model

    @property
    def report(self) -> Report | None:
        """What its build found. None if the model was only loaded, and so is not verified."""
        return self._recipe.report

    @property
    def calibration(self) -> Calibration | None:
        """That of an 8-bit engine. Its `save` writes a file for later builds."""
        return self._recipe.calibration

    def record(self, report: Report, calibration: Calibration | None) -> None:
        """Keep these, and save them with the engine."""
        self._recipe = replace(self._recipe, report=report, calibration=calibration)

    @property
    def batchable(self) -> bool:
        """Whether the first dimension of every input and output is free."""
        specs = (*self.inputs.values(), *self.outputs.values())
        return bool(self.inputs) and all(spec.shape is None or spec.shape[:1] == (None,) for spec in specs)

    @cached_property
    def runs_rows_apart(self) -> bool:
        """Whether it is proved that each row of the outputs depends on that row of the inputs alone."""
        shapes = [spec.shape for spec in self.inputs.values()]
        if not self.batchable or None in shapes:
            return False
        return takes_any_batch(*from_pixels(self.executor.plan.graph, shapes))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        arrays = self._signature.arrange(inputs)
        if state := self.executor.state:
            with state.call():
                results = self._execute(arrays)
        else:
            results = self._execute(arrays)
        return dict(zip(self._signature.outputs, results))  # noqa: B905, as `strict` doubles this line's time

    def reset(self) -> None:
        """Give the variables and tables that calls have changed their first values again."""
        if self.executor.state:
            self.executor.state.reset()

    def prepare(self, ranges: Mapping[str, ShapeRange] | None = None) -> None:
        """Compile and warm up for these shapes now, so that no call waits. By default, for `self.ranges`."""
        string = blank_file() if any(segment.sampling for segment in self.executor.plan.segments) else b""
        for shapes in self._shapes_to_prepare(self.ranges if ranges is None else ranges):
            blank = {
                name: np.full(shapes[name], np.array(string if spec.dtype == STRING else 0, spec.dtype))
                for name, spec in self.inputs.items()
            }
            arrays = self._signature.arrange(blank)
            try:
                with preparing():
                    self.executor(arrays)
            except InputError:  # a sound model may refuse blanks: an empty string is no JPEG
                if self.accelerator:
                    self.accelerator.prepare(max((len(each) for each in arrays if each.ndim), default=1))
        if self.accelerator:
            self.accelerator.enter_service()

    def prepare_for(self, inputs: Mapping[str, Any]) -> None:
        """As `prepare`, for the shapes that these very inputs lead to."""
        with preparing():
            self._execute(self._signature.arrange(inputs))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that holds all that `graphkiln.load` needs. A failure leaves any earlier file as it was."""
        kernels = self.accelerator.kernels() if self.accelerator else {}
        file.write(Path(path), replace(self._recipe, kernels={**self._recipe.kernels, **kernels}))

    def _execute(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return self.executor(arrays)
        except (InputError, ModelError) as error:
            given = (f"{name!r} {shape_text(each.shape)}" for name, each in zip(self.inputs, arrays, strict=True))
            raise InputError(f"The model cannot run on {', '.join(given) or 'no inputs'}. {error}") from None

    def _shapes_to_prepare(self, ranges: Mapping[str, ShapeRange]) -> Iterator[dict[str, tuple[int, ...]]]:
        if unknown := [name for name in ranges if name not in self.inputs]:
            raise InputError(f"A shape is given for {listing(unknown)}, but the model takes {listing(self.inputs)}.")
        ranges = dict(ranges)
        for name, spec in self.inputs.items():
            if name not in ranges:
                if spec.shape is None or None in spec.shape[1:]:
                    return  # there is no telling what will come
                shape = tuple(1 if size is None else size for size in spec.shape)
                ranges[name] = ShapeRange(shape, shape)
        if not self.accelerator:
            yield {name: each.smallest for name, each in ranges.items()}
            return
        batches = {name: each for name, each in ranges.items() if each.smallest[:1] != each.largest[:1]}
        low = max((each.smallest[0] for each in batches.values()), default=1)
        high = min((each.largest[0] for each in batches.values()), default=1)
        # The largest goes first, so that the others find its memory there to share.
        for batch in reversed(
            buckets_between(low, high) if not batches or self.runs_rows_apart else range(low, high + 1)
        ):
            yield {
                name: (batch, *each.largest[1:]) if name in batches else each.largest for name, each in ranges.items()
            }
