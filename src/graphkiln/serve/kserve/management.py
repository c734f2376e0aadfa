"""The calls other than inference. HTTP sends their replies as JSON, and gRPC as the same fields."""

from collections import Counter
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.serve.core.catalog import Catalog, Servable
from graphkiln.serve.datatypes import DATATYPES
from graphkiln.serve.errors import NotFoundError
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.json_data import member
from graphkiln.serve.front.metrics import TRITON_STAGES
from graphkiln.serve.front.statistics import select
from graphkiln.serve.kserve.inference import version_number
from graphkiln.signature import TensorSpec

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "statistics",
    "system_shared_memory",
]


def server_metadata() -> dict[str, Any]:
    try:
        version = metadata.version("graphkiln")
    except metadata.PackageNotFoundError:  # It is being run from a checkout.
        version = "unknown"
    return {"name": "graphkiln", "version": version, "extensions": _EXTENSIONS}


def model_metadata(catalog: Catalog, name: str, version: str) -> dict[str, Any]:
    servable = catalog.find(name, version_number(version))
    signature = servable.interface.signature
    return {
        "name": name,
        "versions": [
            str(number) for number in ([servable.version] if version else sorted(catalog.entry(name).servables))
        ],
        "platform": servable.platform,
        "inputs": _tensors(signature.inputs),
        "outputs": _tensors(signature.outputs),
    }


def _tensors(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "datatype": DATATYPES[spec.dtype],
            "shape": [-1 if size is None else size for size in spec.shape or (None,)],
        }
        for name, spec in specs.items()
    ]


async def statistics(frontend: Frontend, name: str, version: str) -> dict[str, Any]:
    """Of one version, of all versions of a model or, with no name, of all models."""
    catalog = frontend.catalog
    chosen = catalog.servables
    if name:
        try:
            found = catalog.find(name, version_number(version))
        except NotFoundError as error:
            raise InputError(str(error)) from None  # Triton's status for it
        chosen = [found] if version else list(catalog.entry(name).servables.values())
    tallies = await frontend.core.tallies()
    return {"model_stats": [_statistics(servable, tallies.get(servable.serial, Counter())) for servable in chosen]}


def _statistics(servable: Servable, counts: Counter[Any]) -> dict[str, Any]:
    def pair(count: int = 0, ns: int = 0) -> dict[str, int]:
        return {"count": count, "ns": ns}

    successes, batches = counts["status", "OK"], select(counts, "batches")
    computing = {name: stage for name, stage in TRITON_STAGES.items() if name != "queue"}
    return {
        "name": servable.name,
        "version": str(servable.version),
        "last_inference": counts["last inference"],
        "inference_count": counts["rows"],
        "execution_count": sum(batches.values()),
        "inference_stats": {
            "success": pair(successes, sum(select(counts, "request ns").values())),
            "fail": pair(sum(select(counts, "failures").values()), counts["failure ns"]),
            **{name: pair(successes, counts["stage ns", stage]) for name, stage in TRITON_STAGES.items()},
            "cache_hit": pair(),
            "cache_miss": pair(),
        },
        "response_stats": {},
        "batch_stats": [
            {"batch_size": size}
            | {name: pair(runs, counts["batch ns", size, stage]) for name, stage in computing.items()}
            for size, runs in sorted(batches.items())
        ],
        "memory_usage": [],
    }


async def repository_index(frontend: Frontend, ready_only: bool) -> list[dict[str, str]]:
    await frontend.core.rescan()
    rows = []
    for name, entry in sorted(frontend.catalog.models.items()):
        for version, (state, reason) in entry.statuses.items():
            rows.append({"name": name, "version": str(version), "state": state, "reason": entry.fault or reason})
        if not entry.statuses:
            rows.append({"name": name, "state": "UNAVAILABLE" if entry.fault else "", "reason": entry.fault})
    kept = (row for row in rows if row["state"] == "READY" or not ready_only)
    return [{key: value for key, value in row.items() if value} for row in kept]


async def load(frontend: Frontend, name: str, parameters: dict[str, Any]) -> None:
    if any(key.startswith("file:") for key in parameters):
        raise UnsupportedError("graphkiln takes no model files from clients. Put them in the repository.")
    await frontend.core.load(name, member(parameters, "config", str, "the parameters", None))


async def unload(frontend: Frontend, name: str, parameters: dict[str, Any]) -> None:
    await frontend.core.unload(name, member(parameters, "unload_dependents", bool, "the parameters", False))
