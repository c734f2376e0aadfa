"""Loads one version of a model: an engine for each of its signatures, compiled and warm, behind a scheduler."""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from graphkiln.engine import Engine
from graphkiln.engine.file import is_engine
from graphkiln.errors import DeviceError, GraphkilnError, InputError, ModelError, listing
from graphkiln.formats.source import read_source
from graphkiln.runtime.cores import usable_cores
from graphkiln.serve.core.catalog import DEFAULT_SIGNATURE, PREDICT, Method, Servable
from graphkiln.serve.core.instance import Instance
from graphkiln.serve.core.interface import Interface
from graphkiln.serve.core.scheduler import Policy, QueueRule, Scheduler
from graphkiln.serve.core.vetting import uses_gpu, vetted_engine
from graphkiln.serve.errors import printable
from graphkiln.serve.files import warmup
from graphkiln.serve.files.completion import complete
from graphkiln.serve.files.config import (
    Config,
    gpu_precision,
    requested_device,
    settings_without_effect,
    signature_options,
    triton,
)
from graphkiln.serve.files.layout import Source, require_model
from graphkiln.serve.files.models_config import batching_parameters
from graphkiln.serve.settings import SHARED_OPTIONS, Settings
from graphkiln.serve.tfserving.tensors import arrange, replayed
from graphkiln.signature import Signature
from graphkiln.tfgraph.endpoints import default_signature, signature_names

log = logging.getLogger(__name__)

_TRITON_MAX_BATCH_SIZE = 4
_ROOMY_MAX_BATCH_SIZE = 32  # Where there is seldom a config.pbtxt to raise it in.
_MAX_THREADS = 32


@dataclass(frozen=True)
class Version:
    source: Source
    servable: Servable
    description: str
    schedulers: Mapping[str, Scheduler] = field(default_factory=dict)
    """By signature."""
    can_rehearse: bool = False
    """Whether a blank request gets an answer, and leaves no trace in later ones."""
    has_state: bool = False


def load_version(
    serial: int, source: Source, settings: Settings, device_lost: Callable[[DeviceError], None]
) -> Version:
    require_model(source)
    if ignored := settings_without_effect(source.config):
        log.warning("In the config of %s, %s will have no effect.", source, listing(ignored))
    try:
        return _Loader(source, settings, device_lost).load(serial)
    except (GraphkilnError, OSError):
        raise
    except Exception as error:  # A fault of ours must not take down the models that are serving.
        log.exception("Failed to build %s.", source)
        raise ModelError(f"An internal error: {error!r}. The server's log has the details.") from None


class _Loader:
    def __init__(self, source: Source, settings: Settings, device_lost: Callable[[DeviceError], None]) -> None:
        self._source, self._settings, self._device_lost = source, settings, device_lost
        self._batching = batching_parameters(source, settings)
        usual = _TRITON_MAX_BATCH_SIZE if source.origin == "repository" else _ROOMY_MAX_BATCH_SIZE
        given = self._batching.max_batch_size.value or settings.default_max_batch_size
        self._default_rows = usual if given is None else given
        self._options = _load_options(source, settings)
        self._definitions, self._signature = self._read_signatures()

    def load(self, serial: int) -> Version:
        source = self._source
        main_name = self._signature or DEFAULT_SIGNATURE
        main = self._instance(self._options | {"signature": self._signature}, self._complete)
        config = self._complete(main.engine)
        interface = Interface(config, main.engine.inputs, main.engine.outputs)
        instances, unbuilt = self._other_signatures(main_name, main)
        methods = {name: self._method(name, instance.engine) for name, instance in instances.items()}
        servable = Servable(
            serial,
            config.name,
            source.version,
            config.platform,
            config.SerializeToString(),
            interface,
            methods[main_name],
            methods,
            unbuilt,
            source.labels,
        )
        self._warm_as_asked(servable, config, instances)
        if main.is_untuned:
            advice = "Fix them with dims in config.pbtxt or with --shape, or add warm-up requests"
            log.warning("The inputs of %s have free sizes, so each new shape is slow at first. %s.", source, advice)
        if source.has_changed():
            raise ModelError("Its files changed while they were being read.")
        schedulers = {instance: self._scheduler(instance, config) for instance in dict.fromkeys(instances.values())}
        by_name = {name: schedulers[instance] for name, instance in instances.items()}
        description, has_state = f"{main.engine.device}, {main.engine.precision}", any(i.has_state for i in schedulers)
        return Version(source, servable, description, by_name, main.takes_blanks, has_state)

    def _read_signatures(self) -> tuple[dict[str, Any], str | None]:
        """A SavedModel's SignatureDefs, copied so that its graph can be freed, and the name of the main one."""
        chosen = self._options.get("signature")
        if not self._source.is_saved_model:
            return {}, chosen
        meta_graph = read_source(self._source.path, self._options.get("tags")).meta_graph
        names = signature_names(meta_graph)
        chosen = chosen or default_signature(meta_graph)
        if names and self._source.is_tensorflow_serving_layout:  # which needs no default: each request names its own
            chosen = chosen or names[0]
        return {name: copy.deepcopy(meta_graph.signature_def[name]) for name in names}, chosen

    def _complete(self, engine: Engine) -> Config:
        # On so few cores, a second run would only take turns with the first one's helper thread, and slow both.
        threads = self._batching.num_batch_threads.value or int(engine.device == "cpu" and usable_cores() <= 2)
        config = complete(self._source.config, engine, self._default_rows, threads)
        if not self._source.is_tensorflow_serving_layout:
            config.default_model_filename = config.default_model_filename or self._source.path.name
        if self._signature not in (None, DEFAULT_SIGNATURE):
            config.parameters["TF_SIGNATURE_DEF"].string_value = self._signature
        return config

    def _instance(self, options: Mapping[str, Any], configure: Callable[[Engine], Config] | None = None) -> Instance:
        def prepare(engine: Engine) -> Instance:
            specs, rows = engine.inputs, self._default_rows
            if configure:
                config = configure(engine)
                specs, rows = (
                    Interface(config, engine.inputs, engine.outputs).known_inputs(),
                    config.max_batch_size or rows,
                )
            return Instance(engine, specs, rows)

        return vetted_engine(self._source.path, options, self._settings, prepare)

    def _other_signatures(self, main_name: str, main: Instance) -> tuple[dict[str, Instance], dict[str, str]]:
        instances, unbuilt = {main_name: main}, {}
        options = {key: value for key, value in self._options.items() if key in SHARED_OPTIONS}
        is_whole = not self._options.keys() & {"inputs", "outputs", "shapes"}
        for name, definition in self._definitions.items():
            if name == main_name:
                continue
            twins = (other for other in instances if _same_tensors(self._definitions[other], definition))
            if is_whole and (twin := next(twins, None)):
                instances[name] = instances[twin]
            elif not (is_whole and self._source.is_tensorflow_serving_layout):
                unbuilt[name] = f"The model's config or options choose {main_name!r}."
            else:
                try:
                    instance = self._instance(options | {"signature": name})
                    if instance.has_state or main.has_state:
                        raise ModelError(f"It or {main_name!r} changes the model's state, which they cannot share.")
                    instances[name] = instance
                except ModelError as error:
                    log.warning("The signature %r of %s will not be served. %s", name, self._source, error)
                    unbuilt[name] = printable(str(error))
        return instances, unbuilt

    def _method(self, name: str, engine: Engine) -> Method:
        signature = Signature(dict(engine.inputs), dict(engine.outputs))
        if (definition := self._definitions.get(name)) is None:
            return Method(name, signature)
        tensors = ({key: info.name for key, info in side.items()} for side in (definition.inputs, definition.outputs))
        return Method(name, signature, definition.method_name or PREDICT, *tensors)

    def _warm_as_asked(self, servable: Servable, config: Config, instances: Mapping[str, Instance]) -> None:
        source, settings = self._source, self._settings
        try:
            for inputs in warmup.configured_requests(config, servable.interface.signature, source.folder):
                instances[servable.main_method.name].warm_with(servable.interface.to_model(inputs))
            for record in warmup.recorded_requests(source.path) if settings.warmup_records else ():
                for name, given in replayed(record, settings.max_request_bytes):
                    if (name or DEFAULT_SIGNATURE) not in servable.unbuilt:
                        method = servable.method(name)
                        instances[method.name].warm_with(arrange(method.signature, given)[0])
        except InputError as error:
            raise ModelError(f"A warm-up request fails. {error}") from None

    def _scheduler(self, instance: Instance, config: Config) -> Scheduler:
        settings, batching = self._settings, config.dynamic_batching
        usual_size = self._batching.max_enqueued_batches.value * self._default_rows or settings.max_queue_size

        def rule(given: Any) -> QueueRule:
            rejects = given.timeout_action == triton.ModelQueuePolicy.REJECT
            timeout_secs = given.default_timeout_microseconds / 1e6 * rejects or settings.timeout_secs
            return QueueRule(given.max_queue_size or usual_size, timeout_secs, given.allow_timeout_override and rejects)

        policy = Policy(
            threads=min(sum(group.count for group in config.instance_group), _MAX_THREADS),
            max_held_bytes=settings.max_held_bytes,
            default_rule=rule(batching.default_queue_policy),
            max_rows=instance.max_joined_rows,
            split_larger=instance.engine.device != "cpu",
            time_follows_shapes=instance.time_follows_shapes,
            priority_levels=batching.priority_levels,
            default_priority=batching.default_priority_level,
            rules={level: rule(given) for level, given in batching.priority_queue_policy.items()},
        )
        scheduler = Scheduler(instance.run, policy, lambda error: instance.is_healthy() or self._device_lost(error))
        scheduler.start(instance.is_healthy)
        return scheduler


def _same_tensors(one: Any, other: Any) -> bool:
    return one.inputs == other.inputs and one.outputs == other.outputs


def _load_options(source: Source, settings: Settings) -> dict[str, Any]:
    """The keywords for `graphkiln.load`: what the config says, unless the command line says otherwise."""
    config = source.config
    given = {key: value for key, value in settings.load_options.items() if value not in (None, "auto")}
    if settings.model is None or not source.path.is_relative_to(settings.model):
        given = {key: value for key, value in given.items() if key in SHARED_OPTIONS}
    options: dict[str, Any] = {"device": given.get("device") or requested_device(config)}
    if config.output:
        options["outputs"] = [output.name for output in config.output]
    if source.is_saved_model:
        options |= signature_options(config)
    elif source.origin != "lone":
        given.pop("tags", None)
    if not is_engine(source.path):  # A built engine has made these choices already.
        if config.input and not source.is_saved_model:
            options["inputs"] = [entry.name for entry in config.input]
        if uses_gpu(options):
            options["precision"] = gpu_precision(config)
    return options | given
