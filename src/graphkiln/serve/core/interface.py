"""A model's tensors as clients see them, and the passage of arrays between that view and the model's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.errors import InputError, ModelError, listing
from graphkiln.serve.files.completion import full_shape, model_dims
from graphkiln.serve.files.config import Config
from graphkiln.signature import Shape, Signature, TensorSpec, shape_text, zero


class Tensor:
    """An entry of a completed config. Its `outer` side faces the client, and its `inner` side the model."""

    def __init__(self, entry: Any, actual: TensorSpec, batched: bool) -> None:
        self.actual = actual
        self.outer = TensorSpec(actual.dtype, full_shape(entry.dims, batched) if entry.dims else None)
        self.inner = TensorSpec(actual.dtype, full_shape(model_dims(entry), batched) if entry.dims else None)
        self.reshapes = self.outer != self.inner

    def known_spec(self) -> TensorSpec:
        """The model's side, with every size that either the model or its config fixes."""
        if self.inner.shape is None or self.actual.shape is None:
            return self.inner
        sizes = zip(self.actual.shape, self.inner.shape, strict=True)
        return TensorSpec(self.actual.dtype, tuple(own or stated for own, stated in sizes))


class Interface:
    def __init__(self, config: Config, inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]) -> None:
        self.max_batch_size: int = config.max_batch_size
        self.batched = self.max_batch_size > 0
        self._inputs = {entry.name: Tensor(entry, inputs[entry.name], self.batched) for entry in config.input}
        self._outputs = {entry.name: Tensor(entry, outputs[entry.name], self.batched) for entry in config.output}
        self.signature = Signature(
            {name: tensor.outer for name, tensor in self._inputs.items()},
            {name: tensor.outer for name, tensor in self._outputs.items()},
        )

    def to_model(self, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        arrays = dict(zip(self._inputs, self.signature.arrange(given), strict=True))
        if self.batched:
            self._check_batch(arrays)
        for name, tensor in self._inputs.items():
            if tensor.reshapes:
                arrays[name] = _reshape(arrays[name], tensor.outer, tensor.inner)
        return arrays

    def to_client(self, name: str, array: np.ndarray) -> np.ndarray:
        tensor = self._outputs[name]
        if not tensor.inner.admits(array.shape):
            promised = shape_text(tensor.inner.shape)
            raise ModelError(f"Output {name!r} has shape {shape_text(array.shape)}, but the config says {promised}.")
        return _reshape(array, tensor.inner, tensor.outer) if tensor.reshapes else array

    def known_inputs(self) -> dict[str, TensorSpec]:
        return {name: tensor.known_spec() for name, tensor in self._inputs.items()}

    def known_outputs(self) -> dict[str, TensorSpec]:
        return {name: tensor.known_spec() for name, tensor in self._outputs.items()}

    def _check_batch(self, arrays: Mapping[str, np.ndarray]) -> None:
        sizes = {len(array) if array.ndim else 0 for array in arrays.values()}
        if len(sizes) > 1:
            shapes = ", ".join(f"{name!r} is {shape_text(array.shape)}" for name, array in arrays.items())
            raise InputError(f"The inputs must agree in batch size, but {shapes}.")
        for size in sizes:
            if not 1 <= size <= self.max_batch_size:
                allowed = f"1 to {self.max_batch_size}, the model's max_batch_size"
                raise InputError(f"Input {listing(arrays)} has a batch of {size}, but must have {allowed}.")


def choose_outputs(signature: Signature, names: Sequence[str]) -> Sequence[str]:
    """The outputs that a request names, or all if it names none."""
    if not names:
        return list(signature.outputs)
    if unknown := [name for name in names if name not in signature.outputs]:
        raise InputError(f"Unknown output {listing(unknown)}. The model gives {listing(signature.outputs)}.")
    if len(set(names)) < len(names):
        raise InputError(f"The request lists output {max(set(names), key=names.count)!r} more than once.")
    return names


def blank_inputs(specs: Mapping[str, TensorSpec]) -> dict[str, np.ndarray]:
    """The smallest request, for warming up."""
    return {
        name: np.full(filled((None,) if spec.shape is None else spec.shape, 1), zero(spec.dtype), spec.dtype)
        for name, spec in specs.items()
    }


def filled(shape: Shape, free_size: int) -> tuple[int, ...]:
    return tuple(free_size if size is None else size for size in shape)


def _reshape(array: np.ndarray, source: TensorSpec, target: TensorSpec) -> np.ndarray:
    """Free dimensions carry over in order."""
    assert source.shape is not None and target.shape is not None
    free = (size for size, declared in zip(array.shape, source.shape, strict=True) if declared is None)
    return array.reshape([next(free) if size is None else size for size in target.shape])
