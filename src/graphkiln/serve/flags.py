"""Turns the command lines of tritonserver and tensorflow_model_server into that of `graphkiln serve`.

Most of Triton's flags are ours too. The tables hold the rest: each is renamed, has no meaning here, or is refused.
"""

import logging
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence

from graphkiln.errors import InputError, UnsupportedError, listing

log = logging.getLogger(__name__)

_TRUTH = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}

# Switches of ours that the other servers write with a value, as in --strict-readiness=false.
_SWITCHES = {
    **{name: name for name in ("allow-http", "allow-grpc", "allow-metrics", "allow-client-shm")},
    **{name: name for name in ("exit-on-error", "strict-readiness")},
    "enable_model_warmup": "warmup-records",
    "enable_serialization_as_tensor_content": "tensor-content",
    "enable_per_model_batching_parameters": "per-model-batching-parameters",
}
_RENAMED = {
    "model-store": "model-repository",
    "http-max-input-size": "max-request-bytes",
    "port": "grpc-port",
    "file_system_poll_wait_seconds": "version-poll-secs",
    "model_config_file_poll_wait_seconds": "model-config-poll-secs",
    "saved_model_tags": "tags",
    **{name: name.replace("_", "-") for name in ("model_name", "model_base_path", "model_config_file")},
    **{
        f"{name}_file": f"{name}_file".replace("_", "-")
        for name in ("batching_parameters", "monitoring_config", "ssl_config")
    },
}
_GRPC_OPTIONS = {
    "grpc-keepalive-time": "grpc.keepalive_time_ms",
    "grpc-keepalive-timeout": "grpc.keepalive_timeout_ms",
    "grpc-keepalive-permit-without-calls": "grpc.keepalive_permit_without_calls",
    "grpc-http2-max-pings-without-data": "grpc.http2.max_pings_without_data",
    "grpc-http2-min-recv-ping-interval-without-data": "grpc.http2.min_ping_interval_without_data_ms",
    "grpc-http2-max-ping-strikes": "grpc.http2.max_ping_strikes",
    "grpc-max-connection-age": "grpc.max_connection_age_ms",
    "grpc-max-connection-age-grace": "grpc.max_connection_age_grace_ms",
}
_GRPC_TLS = {"grpc-server-cert": "tls-certificate", "grpc-server-key": "tls-key", "grpc-root-cert": "tls-client-ca"}
_GRPC_TLS_SWITCHES = ("grpc-use-ssl", "grpc-use-ssl-mutual")

# They tune machinery that we do not have, or ask for what we always do.
_IDLE_SWITCHES = """
    allow-cpu-metrics allow-gpu-metrics disable-auto-complete-config enable-peer-access log-error log-info log-warning
    strict-model-config allow_version_labels_for_unavailable_models enable_batching enable_grpc_healthcheck_service
    enable_profiler enable_signature_method_name_check flush_filesystem_caches
    remove_unused_fields_from_bundle_metagraph xla_cpu_compilation_enabled xla_gpu_compilation_enabled
""".split()
_IDLE = """
    backend-directory buffer-manager-thread-count cache-config cache-directory cuda-memory-pool-byte-size
    cuda-virtual-address-size grpc-infer-allocation-pool-size grpc-infer-response-compression-level host-policy
    http-thread-count id log-format metrics-config metrics-interval-ms min-supported-compute-capability
    model-load-gpu-limit model-load-retry-count model-load-thread-count pinned-memory-pool-byte-size rate-limit
    rate-limit-resource repoagent-directory response-cache-byte-size trace-config trace-count trace-file trace-level
    trace-log-frequency trace-rate grpc_max_threads load_retry_interval_micros max_num_load_retries num_load_threads
    num_request_iterations_for_warmup num_unload_threads per_process_gpu_memory_fraction rest_api_num_threads
    tensorflow_inter_op_parallelism tensorflow_intra_op_parallelism tensorflow_session_parallelism
""".split()

# Without these, clients would be turned away, or let in, or answered otherwise.
_REFUSED_SWITCHES = """
    allow-sagemaker allow-vertex-ai model-namespacing reuse-grpc-port reuse-http-port prefer_tflite_model
    rest_api_enable_cors_support use_alts_credentials
""".split()
_REFUSED = """
    grpc-header-forward-pattern grpc-restricted-protocol http-header-forward-pattern http-restricted-api flagfile
    grpc_socket_path mixed_precision platform_config_file tensorflow_session_config_file
""".split()


def _rest_port(value: str) -> list[str]:
    return ["--no-allow-http"] if value == "0" else ["--allow-http", f"--http-port={value}"]


def _backend_config(value: str) -> list[str]:
    key, _, setting = value.rpartition(",")[2].partition("=")
    return [f"--{key}={setting}"] if key == "default-max-batch-size" else []


def _timeout(value: str) -> list[str]:
    if not value.isdecimal():
        raise InputError(f"--rest_api_timeout_in_ms is {value!r}, but must be a number of milliseconds.")
    return [f"--timeout-secs={int(value) / 1000}"]


_CONVERTED: dict[str, Callable[[str], list[str]]] = {
    "rest_api_port": _rest_port,
    "rest_api_timeout_in_ms": _timeout,
    "backend-config": _backend_config,
    "grpc_channel_arguments": lambda value: [f"--grpc-option={option}" for option in value.split(",") if option],
}
_ALL_SWITCHES = {*_SWITCHES, *_IDLE_SWITCHES, *_REFUSED_SWITCHES, *_GRPC_TLS_SWITCHES}
_WITH_VALUES = {*_RENAMED, *_GRPC_OPTIONS, *_GRPC_TLS, *_IDLE, *_REFUSED, *_CONVERTED}


def translate(
    arguments: Sequence[str], has_model: Callable[[list[str]], bool], environment: Mapping[str, str]
) -> list[str]:
    """`has_model` says whether a command line of ours names something to serve."""
    ours: list[str] = []
    theirs: dict[str, str] = {}
    idle = []
    for name, value in _pairs(arguments):
        if name is None:
            ours.append(value)
            continue
        theirs[name] = value
        if name in _REFUSED or (name in _REFUSED_SWITCHES and _truth(name, value)):
            raise UnsupportedError(f"graphkiln does not support --{name}.")
        ours += (translated := _translate_one(name, value))
        if not translated and name not in (*_GRPC_TLS, *_GRPC_TLS_SWITCHES, *_REFUSED_SWITCHES, "enable_batching"):
            idle.append(f"--{name}")
    if idle:
        log.warning("These flags have no effect on graphkiln: %s.", listing(idle, limit=len(idle)))
    ours += _grpc_tls(theirs)
    from_container = bool(environment.keys() & {"MODEL_NAME", "MODEL_BASE_PATH"})
    if from_container and not has_model(ours):  # as the entry script of TensorFlow Serving's image reads them
        name = environment.get("MODEL_NAME", "model")
        ours = [
            f"--model-name={name}",
            f"--model-base-path={posixpath.join(environment.get('MODEL_BASE_PATH', '/models'), name)}",
            *ours,
        ]
    elif "port" not in theirs and not any("_" in name for name in theirs):
        return ours
    return _tensorflow_serving_ports(ours, from_container) + ours


def _tensorflow_serving_ports(ours: Sequence[str], from_container: bool) -> list[str]:
    """They go first, so that any that are given win."""
    given = {word.partition("=")[0] for word in ours}
    ports = ["--grpc-port=8500", "--http-port=8501"]
    ports += [] if from_container or "--http-port" in given else ["--no-allow-http"]
    return ports + ([] if "--metrics-port" in given else ["--no-allow-metrics"])


def _pairs(arguments: Sequence[str]) -> Iterator[tuple[str | None, str]]:
    """Each flag of the tables with its value, and every other word with None."""
    words = list(reversed(arguments))
    while words:
        word = words.pop()
        name, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--") or name not in _ALL_SWITCHES | _WITH_VALUES:
            yield None, word
        elif equals:
            yield name, value
        elif name in _ALL_SWITCHES:
            yield name, words.pop() if words and words[-1].lower() in _TRUTH else "true"
        elif words:
            yield name, words.pop()
        else:
            raise InputError(f"--{name} needs a value.")


def _translate_one(name: str, value: str) -> list[str]:
    if name in _SWITCHES:
        return [f"--{'' if _truth(name, value) else 'no-'}{_SWITCHES[name]}"]
    if name in _RENAMED:
        return [f"--{_RENAMED[name]}={value}"] if value else []
    if name in _GRPC_OPTIONS:
        return [
            f"--grpc-option={_GRPC_OPTIONS[name]}={int(_TRUTH[value.lower()]) if value.lower() in _TRUTH else value}"
        ]
    return _CONVERTED[name](value) if name in _CONVERTED else []


def _grpc_tls(theirs: Mapping[str, str]) -> list[str]:
    plain, mutual = (_truth(name, theirs.get(name, "false")) for name in _GRPC_TLS_SWITCHES)
    if not (plain or mutual):
        return []
    needed = [name for name in _GRPC_TLS if mutual or name != "grpc-root-cert"]
    if missing := [f"--{name}" for name in needed if name not in theirs]:
        raise InputError(f"TLS for gRPC needs {listing(missing)}.")
    return ["--tls-grpc-only", *(f"--{_GRPC_TLS[name]}={theirs[name]}" for name in needed)]


def _truth(name: str, value: str) -> bool:
    if value.lower() not in _TRUTH:
        raise InputError(f"--{name} is {value!r}, but must be true or false.")
    return _TRUTH[value.lower()]
