"""Reads config.pbtxt, refuses what we cannot honour, and says how the rest shapes an engine."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import json_format, text_format
from google.protobuf.message import Message

from graphkiln.errors import InputError, ModelError, UnsupportedError, listing
from graphkiln.formats.schemas import Schema

triton = Schema("triton", package="inference")

Config: TypeAlias = Any
"""A `ModelConfig` message."""

PLATFORMS = {"graphdef": "tensorflow_graphdef", "saved_model": "tensorflow_savedmodel"}
ENSEMBLE = "ensemble"

# Serving without one of these would give other answers than Triton does.
_REFUSED = {
    "batch_input",
    "batch_output",
    "cc_model_filenames",
    "ensemble_scheduling.step.model_namespace",
    "input.allow_ragged_batch",
    "input.is_shape_tensor",
    "input.optional",
    "model_operations.op_library_filename",
    "model_repository_agents.agents",
    "model_transaction_policy.decoupled",
    "optimization.execution_accelerators.cpu_execution_accelerator",
    "output.is_shape_tensor",
    "parameters.TF_INIT_OPS_FILE",
    "sequence_batching",
}
# These bear on speed alone, but enough that their owner should hear that they do nothing.
_WITHOUT_EFFECT = {
    "dynamic_batching.max_queue_delay_microseconds",
    "dynamic_batching.preferred_batch_size",
    "instance_group.rate_limiter",
    "response_cache.enable",
}

_TENSORRT_PARAMETERS = ("precision_mode", "minimum_segment_size", "max_workspace_size_bytes", "max_cached_engines")


def read_config(folder: Path, variant: str | None = None, override: str | None = None) -> Config:
    """The checked config of the model in `folder`: `override` (JSON), configs/VARIANT.pbtxt, config.pbtxt or none."""
    config = triton.ModelConfig()
    if override is not None:
        try:
            json_format.Parse(override, config)
        except (json_format.ParseError, TypeError) as error:
            raise InputError(f"Cannot parse the config that was sent: {str(error).splitlines()[0]}") from None
    else:
        paths = [file_inside(folder, f"configs/{variant}.pbtxt")] if variant else []
        if path := next(filter(Path.exists, [*paths, folder / "config.pbtxt"]), None):
            read_message(path, config)
    _check(config)
    return config


def _check(config: Config) -> None:
    if refused := sorted(_REFUSED.intersection(_settings(config))):
        raise UnsupportedError(f"Its config sets {listing(refused)}, which graphkiln does not support.")
    if config.platform not in ("", ENSEMBLE, *PLATFORMS.values()) or config.backend not in ("", "tensorflow"):
        named = listing(filter(None, [config.platform, config.backend]))
        raise UnsupportedError(f"Its config asks for {named}, but graphkiln serves TensorFlow models only.")
    if (config.platform == ENSEMBLE) != config.HasField("ensemble_scheduling"):
        raise ModelError('An ensemble needs both platform: "ensemble" and ensemble_scheduling.')
    if config.max_batch_size < 0:
        raise ModelError(f"max_batch_size is {config.max_batch_size}, but must be 0 or more.")
    _check_priorities(config.dynamic_batching)
    gpu_precision(config)


def _check_priorities(batching: Any) -> None:
    if not (levels := batching.priority_levels):
        return
    if not 1 <= batching.default_priority_level <= levels:
        raise ModelError(f"default_priority_level is {batching.default_priority_level}, but must be 1 to {levels}.")
    if stray := [level for level in batching.priority_queue_policy if not 1 <= level <= levels]:
        raise ModelError(f"priority_queue_policy has the level {stray[0]}, but its levels must be 1 to {levels}.")
    if batching.preserve_ordering and levels > 1:
        raise ModelError(f"preserve_ordering allows one priority level, but priority_levels is {levels}.")


def read_message(path: Path, message: Any) -> Any:
    """`message`, filled from a file in protobuf's text format."""
    try:
        return text_format.Parse(read_text(path), message)
    except text_format.ParseError as error:
        raise ModelError(f"Cannot parse {path}:{error}") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text.") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None


def file_inside(folder: Path, name: str) -> Path:
    """The path of a file that a config names. Neither the name nor a link may lead out of `folder`."""
    if "\0" in name or not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise ModelError(f"Its config names the file {name!r}, which is outside {folder}.")
    return folder / name


def settings_without_effect(config: Config) -> list[str]:
    other_gpus = any(gpu != 0 for group in config.instance_group for gpu in group.gpus)
    return sorted(_WITHOUT_EFFECT.intersection(_settings(config))) + ["instance_group.gpus"] * other_gpus


def _settings(message: Message, prefix: str = "") -> Iterator[str]:
    """The dotted name of every field and map key that is set."""
    for field, value in message.ListFields():
        name = prefix + field.name
        yield name
        if isinstance(value, Mapping):
            yield from (f"{name}.{key}" for key in value)
        elif field.message_type:
            for item in [value] if isinstance(value, Message) else value:
                yield from _settings(item, f"{name}.")


def signature_options(config: Config) -> dict[str, Any]:
    """The keywords for `graphkiln.load` that choose a signature of a SavedModel."""
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    options: dict[str, Any] = {}
    if signature := parameters.get("TF_SIGNATURE_DEF"):
        options["signature"] = signature
    if tags := parameters.get("TF_GRAPH_TAG"):
        options["tags"] = [tag.strip() for tag in tags.split(",")]
    return options


def requested_device(config: Config) -> str:
    kinds = {group.kind for group in config.instance_group}
    if triton.ModelInstanceGroup.KIND_GPU in kinds:
        return "cuda"
    return "cpu" if kinds == {triton.ModelInstanceGroup.KIND_CPU} else "auto"


def gpu_precision(config: Config) -> str:
    """The precision that the config's accelerators ask of a GPU."""
    precision = "auto"
    for accelerator in config.optimization.execution_accelerators.gpu_execution_accelerator:
        if accelerator.name == "tensorrt":
            precision = _tensorrt_precision(accelerator.parameters)
        elif accelerator.name == "auto_mixed_precision":
            precision = "fp16"
        elif accelerator.name != "gpu_io":
            raise UnsupportedError(f"Its config names the unknown accelerator {accelerator.name!r}.")
    return precision


def _tensorrt_precision(parameters: Mapping[str, str]) -> str:
    if unknown := sorted(parameters.keys() - _TENSORRT_PARAMETERS):
        raise ModelError(f"The tensorrt accelerator takes {listing(_TENSORRT_PARAMETERS)}, not {listing(unknown)}.")
    if (mode := parameters.get("precision_mode")) is None:
        return "auto"
    if mode.upper() not in ("FP32", "FP16"):
        raise UnsupportedError(f"precision_mode is {mode!r}, but must be FP32 or FP16.")
    return mode.lower()


def as_dict(message: Message) -> dict[str, Any]:
    """A config as Triton reports it. Unlike protobuf's JSON, this leaves 64-bit integers as numbers."""
    fields = [field for field in message.DESCRIPTOR.fields if not field.has_presence or message.HasField(field.name)]
    return {field.name: _plain(field, getattr(message, field.name)) for field in fields}


def _plain(field: Any, value: Any) -> Any:
    if isinstance(value, Message):
        return as_dict(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(field, item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(field, item) for item in value]
    named = field.enum_type and field.enum_type.values_by_number.get(value)
    return named.name if named else value
