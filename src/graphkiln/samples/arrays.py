"""NumPy's files."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError

import numpy as np

from graphkiln.errors import InputError, listing
from graphkiln.signature import STRING, TensorSpec
from graphkiln.writing import replacing

ARRAY_SUFFIXES = (".npy", ".npz")

_LARGEST_IN_MEMORY = 2**24  # bytes


def read_arrays(path: Path, specs: Mapping[str, TensorSpec]) -> dict[str, np.ndarray]:
    """An `.npz` keyed by input name, or one nameless array for a model with one input. Large arrays stay on disk."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
                names = specs if specs.keys() <= members.keys() else members  # labels may lie beside the inputs
                arrays = {name: _member(archive, members[name]) for name in names}
        else:
            arrays = {"arr_0": np.lib.format.open_memmap(path, "r")}
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"Cannot read the samples {path}. Give a whole .npz or .npy file, with numbers or fixed-width bytes."
        ) from None
    if list(arrays) == ["arr_0"] and "arr_0" not in specs:
        if len(specs) != 1:
            raise InputError(f"{path} holds one array, but the model takes {listing(specs)}. Give an .npz with those.")
        arrays = dict.fromkeys(specs, arrays["arr_0"])
    return {name: _fitted(array, specs[name].dtype) if name in specs else array for name, array in arrays.items()}


def _fitted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """NumPy makes float64 and int64 unasked. Any other mismatch, such as bytes for floats, is a mistake to refuse."""
    if array.dtype == dtype or array.dtype.kind != dtype.kind or dtype.kind not in "fi" or not array.size:
        return array
    if dtype.kind == "i" and not np.iinfo(dtype).min <= array.min() <= array.max() <= np.iinfo(dtype).max:
        return array
    if array.nbytes <= _LARGEST_IN_MEMORY:
        return array.astype(dtype)
    with tempfile.TemporaryFile() as file:
        fitted = np.memmap(file, dtype, "w+", shape=array.shape)
    fitted[...] = array
    return fitted


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as stream:
        if member.file_size <= _LARGEST_IN_MEMORY:
            return np.lib.format.read_array(stream)
        with tempfile.NamedTemporaryFile() as unpacked:  # the mapping outlives the name
            shutil.copyfileobj(stream, unpacked)
            unpacked.flush()
            return np.lib.format.open_memmap(unpacked.name, "r")


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """An `.npz` with no pickle in it. `np.savez` would take an array named "file" for its own parameter."""
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(bytes) if array.dtype == STRING else array, allow_pickle=False)
