"""What the converters of TensorFlow 1 and 2 share: a model, its options, and the engine that was last built."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from graphkiln.engine import Engine, build
from graphkiln.engine.pipeline import Names, listed
from graphkiln.engine.signatures import DEFAULT_SIGNATURE
from graphkiln.errors import InputError
from graphkiln.formats.locate import SAVED_MODEL_FILES
from graphkiln.formats.source import read_source
from graphkiln.signature import ShapeRange, TensorSpec
from graphkiln.tfgraph import Endpoint, extract
from graphkiln.trt_convert.parameters import TrtConversionParams, UsageError, log, notice, precision_for

PathLike = str | os.PathLike[str]

ENGINE_FILE = "model.engine"


class Conversion:
    def __init__(
        self,
        path: PathLike,
        params: TrtConversionParams,
        tags: Names = None,
        signature: str | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        self._path, self._tags, self._signature, self._outputs = Path(path), listed(tags), signature, outputs
        self._precision, self._batch = precision_for(params), params.max_batch_size or 1
        self.calibrates = self._precision == "int8" and params.use_calibration
        self._engine: Engine | None = None
        notice(**params._asdict())
        if signature not in (None, DEFAULT_SIGNATURE):
            log.warning("An engine has one signature, so %r becomes %r.", signature, DEFAULT_SIGNATURE)

    @cached_property
    def inputs(self) -> Mapping[str, Endpoint]:
        return extract(read_source(self._path, self._tags), outputs=self._outputs, signature=self._signature).inputs

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise UsageError(f"There is no engine yet. Call convert(){' and calibrate it' * self.calibrates} first.")
        return self._engine

    def build(self, samples: Iterable[Any] | None = None, batch: int = 1) -> Engine:
        """For batches up to `batch`, or `max_batch_size`. A second build keeps the first one's calibration."""
        self._batch = max(self._batch, batch)
        specs = {name: end.spec for name, end in self.inputs.items()} if self._batch > 1 else {}
        self._engine = build(
            self._path,
            tags=self._tags,
            signature=self._signature,
            outputs=self._outputs,
            precision=self._precision,
            shapes={name: bounds for name, spec in specs.items() if (bounds := _up_to(self._batch, spec))},
            samples=samples,
            calibration=self._engine.calibration if self._engine and samples is None else None,
        )
        return self._engine

    def save(self, folder: PathLike) -> None:
        engine, folder = self.engine, Path(folder)
        if any((folder / name).exists() for name in SAVED_MODEL_FILES):
            raise InputError(f"{folder} holds a SavedModel, which would be loaded in place of the engine. Use another.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write the folder {folder}: {error.strerror}.") from None
        engine.save(folder / ENGINE_FILE)


def _up_to(batch: int, spec: TensorSpec | None) -> ShapeRange | None:
    """Only if the batch is all that is free, since a range would fix any other size."""
    if spec is None or not spec.shape or spec.shape[0] is not None or not all(row := spec.shape[1:]):
        return None
    return ShapeRange((1, *filter(None, row)), (batch, *filter(None, row)))
