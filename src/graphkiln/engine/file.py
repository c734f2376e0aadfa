"""The engine file: a zip archive of JSON, an ONNX graph and raw bytes. docs/engine-file.md describes it."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from graphkiln.engine.recipe import Recipe
from graphkiln.errors import ModelError, listing
from graphkiln.ir import Model
from graphkiln.ir.host import HOST_OPS
from graphkiln.ir.serialize import from_proto, to_proto
from graphkiln.ir.values import HOST
from graphkiln.precision import Calibration
from graphkiln.signature import STRING, ShapeRange, Signature, TensorSpec, type_name
from graphkiln.verify import Report
from graphkiln.writing import replacing

FORMAT_VERSION = 1
"""Raised only for a change that an older reader would get wrong. It passes over members and keys that it lacks."""

_MANIFEST = "graphkiln.json"
_GRAPH = "graph.onnx"
_WEIGHTS = "weights.bin"
_REPORT = "report.json"
_CALIBRATION = "calibration.json"
_KERNELS = "kernels/"
_FIRST_NAME_OFFSET = 30  # in a zip archive
_DAMAGE = (
    OSError,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    DecodeError,
    KeyError,
    TypeError,
    ValueError,
    RuntimeError,
)


def is_engine(path: Path) -> bool:
    """By its first bytes, so that a truncated engine is still known for one."""
    try:
        with path.open("rb") as stream:
            start = stream.read(_FIRST_NAME_OFFSET + len(_MANIFEST))
    except OSError:
        return False
    return start.startswith(b"PK") and start.endswith(_MANIFEST.encode())


def write(path: Path, recipe: Recipe) -> None:
    with replacing(path) as stream:
        _write_archive(stream, recipe)


def read(path: Path) -> Recipe:
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format_version"] > FORMAT_VERSION:
                raise ModelError(
                    f"{path} has format version {manifest['format_version']}, and this graphkiln reads up to "
                    f"{FORMAT_VERSION}. Upgrade graphkiln."
                )
            if unknown := [name for name in manifest["host_ops"] if name not in HOST_OPS]:
                raise ModelError(f"{path} uses {listing(unknown)}, which this graphkiln lacks. Upgrade graphkiln.")
            return _read_archive(archive, manifest)
    except _DAMAGE as error:
        raise ModelError(f"The engine {path} is truncated or damaged ({error}). Copy or build it again.") from None


def _write_archive(stream: BinaryIO, recipe: Recipe) -> None:
    proto, weights = to_proto(recipe.model.graph)
    places, distinct, size = {}, {}, 0
    for name, array in weights.items():
        digest = hashlib.sha256(_bytes_of(array)).digest()
        if digest not in distinct:
            distinct[digest] = size, array
            size += array.nbytes + _padding(array)
        places[name] = [distinct[digest][0], array.nbytes]
    manifest = {
        "format_version": FORMAT_VERSION,
        "source_kind": recipe.source_kind,
        "changes": list(recipe.changes),
        "precision": recipe.precision,
        "inputs": _specs_to_json(recipe.model.signature.inputs),
        "outputs": _specs_to_json(recipe.model.signature.outputs),
        "ranges": {name: [each.smallest, each.largest] for name, each in recipe.ranges.items()},
        "host_ops": sorted({node.op_type for node in recipe.model.graph.all_nodes() if node.domain == HOST}),
        "weights": places,
    }
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest), zipfile.ZIP_DEFLATED)
        archive.writestr(_GRAPH, proto.SerializeToString(), zipfile.ZIP_DEFLATED)
        with archive.open(_WEIGHTS, "w", force_zip64=size >= zipfile.ZIP64_LIMIT // 2) as member:
            for _, array in distinct.values():
                member.write(_bytes_of(array))
                member.write(bytes(_padding(array)))
        for name, record in ((_REPORT, recipe.report), (_CALIBRATION, recipe.calibration)):
            if record:
                archive.writestr(name, record.to_json(), zipfile.ZIP_DEFLATED)
        for key, content in recipe.kernels.items():
            archive.writestr(_KERNELS + key, content, zipfile.ZIP_DEFLATED)


def _read_archive(archive: zipfile.ZipFile, manifest: Mapping[str, Any]) -> Recipe:
    weights, names = memoryview(archive.read(_WEIGHTS)), archive.namelist()

    def read_weight(name: str) -> memoryview:
        offset, size = manifest["weights"][name]
        return weights[offset : offset + size]

    graph = from_proto(onnx.ModelProto.FromString(archive.read(_GRAPH)), read_weight)
    return Recipe(
        Model(graph, Signature(_specs_from_json(manifest["inputs"]), _specs_from_json(manifest["outputs"]))),
        manifest["precision"],
        manifest["source_kind"],
        {name: ShapeRange(tuple(low), tuple(high)) for name, (low, high) in manifest["ranges"].items()},
        {name.removeprefix(_KERNELS): archive.read(name) for name in names if name.startswith(_KERNELS)},
        tuple(manifest["changes"]),
        Report.from_json(archive.read(_REPORT)) if _REPORT in names else None,
        Calibration.from_json(archive.read(_CALIBRATION), _CALIBRATION) if _CALIBRATION in names else None,
    )


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _padding(array: np.ndarray) -> int:
    """Keeps the next weight aligned."""
    return -array.nbytes % 16


def _specs_to_json(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": name, "type": type_name(spec.dtype), "shape": spec.shape} for name, spec in specs.items()]


def _specs_from_json(entries: list[dict[str, Any]]) -> dict[str, TensorSpec]:
    return {
        entry["name"]: TensorSpec(
            STRING if entry["type"] == "string" else np.dtype(entry["type"]),
            None if entry["shape"] is None else tuple(entry["shape"]),
        )
        for entry in entries
    }
