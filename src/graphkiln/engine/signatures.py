"""An engine called as scripts call a loaded SavedModel: `model.signatures["serving_default"](input_1=x)`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.errors import InputError, listing
from graphkiln.signature import TensorSpec

if TYPE_CHECKING:
    from graphkiln.engine.engine import Engine

DEFAULT_SIGNATURE = "serving_default"


class Answer(np.ndarray):
    """An array that also has the method by which scripts unwrap a TensorFlow tensor."""

    def numpy(self) -> Any:
        return self.view(np.ndarray)[()]


class SignatureFunction:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    @property
    def structured_input_signature(self) -> tuple[tuple[()], Mapping[str, TensorSpec]]:
        return (), self._engine.inputs

    @property
    def structured_outputs(self) -> Mapping[str, TensorSpec]:
        return self._engine.outputs

    def __call__(self, /, *arrays: Any, **named: Any) -> dict[str, Answer]:
        """Inputs with no name go in the signature's order."""
        placed = dict(zip(self._engine.inputs, arrays, strict=False))
        if len(placed) < len(arrays) or placed.keys() & named.keys():
            raise InputError(f"Too many inputs are given. The model takes {listing(self._engine.inputs)}.")
        return {name: array.view(Answer) for name, array in self._engine.run(placed | named).items()}
