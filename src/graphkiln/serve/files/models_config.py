"""TensorFlow Serving's configuration files: the list of models, batching parameters and monitoring."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphkiln.errors import InputError, ModelError, UnsupportedError
from graphkiln.formats.schemas import Schema
from graphkiln.serve.errors import blame
from graphkiln.serve.files.config import read_message, triton
from graphkiln.serve.files.layout import Home, Source, check_names
from graphkiln.serve.files.mirror import Fetch, local_path, read_through
from graphkiln.serve.files.store import Location, Url, location
from graphkiln.serve.settings import Settings

log = logging.getLogger(__name__)

serving = Schema("serving", package="tensorflow.serving")


def configured_homes(settings: Settings) -> list[Home]:
    if settings.model_config_file:
        homes = listed_homes(_read_list(settings.model_config_file))
        if not homes:  # It may be in the midst of being written, and must not unload every model.
            raise ModelError(f"{settings.model_config_file} lists no models.")
        return homes
    if settings.model_base_path:
        return [
            _home(serving.ModelConfig(name=settings.model_name or "default", base_path=str(settings.model_base_path)))
        ]
    return []


def _read_list(place: Location) -> Any:
    path = local_path(place)

    def read(fetch: Fetch) -> Any:
        fetch(path)
        if isinstance(place, Url) and not path.is_file():
            raise ModelError(f"Cannot read {place}: nothing is stored there.")
        return read_message(path, serving.ModelServerConfig())

    return read_through(path, read)


def listed_homes(server_config: Any, roots: Sequence[Location] | None = None) -> list[Home]:
    """A list that a client sends may name only what lies in `roots`, the folders that the server was given."""
    if server_config.HasField("custom_model_config"):
        raise UnsupportedError("The list of models sets 'custom_model_config', which graphkiln does not support.")
    homes = [_home(entry, roots) for entry in server_config.model_config_list.config]
    check_names(homes)
    return homes


def _home(entry: Any, roots: Sequence[Location] | None = None) -> Home:
    if not entry.name or not entry.base_path or "\0" in entry.base_path:
        raise InputError(f"Each listed model needs a name and a base_path, and {entry.name!r} lacks one.")
    if entry.model_platform not in ("", "tensorflow"):
        raise UnsupportedError(
            f"Model {entry.name!r} has the model_platform {entry.model_platform!r}, not 'tensorflow'."
        )
    with blame(f"model {entry.name!r}"):
        place = location(entry.base_path)
    if roots is not None and not any(_is_within(place, root) for root in roots):
        raise InputError(f"The base_path of {entry.name!r} is outside the folders that this server was given.")
    if entry.HasField("logging_config"):
        raise UnsupportedError(f"Model {entry.name!r} sets 'logging_config', but graphkiln keeps no log of tensors.")
    policy = None
    if choice := entry.model_version_policy.WhichOneof("policy_choice"):
        policy = triton.ModelVersionPolicy(**{choice: {}})
        # The two servers number the choices differently, but the fields of each alike.
        getattr(policy, choice).MergeFromString(getattr(entry.model_version_policy, choice).SerializeToString())
    return Home(entry.name, local_path(place, owner=entry.name), "base path", policy, dict(entry.version_labels))


def _is_within(place: Location, root: Location) -> bool:
    if isinstance(place, Url):
        return isinstance(root, Url) and place.is_within(root)
    return isinstance(root, Path) and place.resolve().is_relative_to(root.resolve())


def batching_parameters(source: Source, settings: Settings) -> Any:
    parameters = serving.BatchingParameters()
    own = source.path / "batching_params.pbtxt"
    path = own if settings.per_model_batching_parameters and own.is_file() else settings.batching_parameters_file
    if path and source.origin != "repository":
        read_message(path, parameters)
        for name in ("max_batch_size", "max_enqueued_batches", "num_batch_threads"):
            if parameters.HasField(name) and not 0 < getattr(parameters, name).value < 2**31:
                raise ModelError(f"In {path}, {name} is {getattr(parameters, name).value}, but must be 1 or more.")
        if parameters.pad_variable_length_inputs:
            log.warning("pad_variable_length_inputs has no effect: padding would change a request's answer.")
    return parameters


def metrics_paths(settings: Settings) -> set[str]:
    paths = {"/metrics", "/monitoring/prometheus/metrics"}
    if settings.monitoring_config_file:
        paths.add(read_message(settings.monitoring_config_file, serving.MonitoringConfig()).prometheus_config.path)
    return paths - {""}
