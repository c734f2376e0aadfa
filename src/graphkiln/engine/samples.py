"""Inputs to run an engine on: from a file, or made up."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from graphkiln.errors import InputError, listing
from graphkiln.signature import STRING, ShapeRange, TensorSpec


def read_samples(path: Path, specs: Mapping[str, TensorSpec]) -> dict[str, np.ndarray]:
    """An `.npz` keyed by input name, or an `.npy` for a model with one input."""
    try:
        loaded = np.load(path)
        if not isinstance(loaded, np.ndarray):
            with loaded:
                return dict(loaded)
    except OSError as error:
        raise InputError(f"Cannot read the samples {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"Cannot read the samples {path}. Give a whole .npz or .npy file, with numbers or fixed-width bytes."
        ) from None
    if len(specs) != 1:
        raise InputError(f"{path} holds one array, but the model takes {listing(specs)}. Give an .npz with those keys.")
    return dict.fromkeys(specs, loaded)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """An `.npz` with no pickle in it. `np.savez` would take an array named "file" for its own parameter."""
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array.astype(bytes) if array.dtype == STRING else array, allow_pickle=False)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def random_inputs(specs: Mapping[str, TensorSpec], ranges: Mapping[str, ShapeRange]) -> dict[str, np.ndarray]:
    """The largest shape of each range, or else a batch of one. Integers are 0 or 1, which suits ids and masks."""
    random, arrays = np.random.default_rng(0), {}
    for name, spec in specs.items():
        if spec.dtype == STRING:
            raise InputError(f"Input {name!r} takes strings, which cannot be made up. Give --samples.")
        if name in ranges:
            shape = ranges[name].largest
        elif spec.shape is None or None in spec.shape[1:]:
            raise InputError(f"Input {name!r} is {spec}. Give its size with --shape, or give --samples.")
        else:
            shape = tuple(1 if size is None else size for size in spec.shape)
        drawn = random.integers(0, 2, shape) if spec.dtype.kind in "biu" else random.random(shape)
        arrays[name] = np.asarray(drawn, spec.dtype)
    return arrays
