"""Everything that the command line can say about a server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from graphkiln.serve.files.store import Location

ControlMode = Literal["none", "poll", "explicit"]

SHARED_OPTIONS = ("device", "precision", "tags")
"""The keywords for `graphkiln.load` that apply to all models. The rest apply to a lone one."""


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Settings:
    model: Path | None = None
    """For a URL, the place of its copy."""
    load_options: Mapping[str, Any] = field(default_factory=dict)

    # Triton's repositories
    model_repository: Sequence[Location] = ()
    model_control_mode: ControlMode = "none"
    load_model: Sequence[str] = ()
    repository_poll_secs: float = 15
    model_config_name: str | None = None
    default_max_batch_size: int | None = None

    # TensorFlow Serving's models
    model_name: str | None = None
    model_base_path: Location | None = None
    model_config_file: Location | None = None
    model_config_poll_secs: float = 0
    version_poll_secs: float = 1
    batching_parameters_file: Path | None = None
    per_model_batching_parameters: bool = False
    monitoring_config_file: Path | None = None
    warmup_records: bool = True
    tensor_content: bool = False

    # Listeners. None is off.
    http: Address | None = None
    grpc: Address | None = None
    metrics: Address | None = None
    grpc_options: Sequence[str] = ()
    workers: int = 0

    # Access
    token: str | None = field(default=None, repr=False)
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    tls_grpc_only: bool = False
    ssl_config_file: Path | None = None
    allow_client_shm: bool = False

    # Limits
    max_request_bytes: int = 64 << 20
    max_queue_size: int = 1024
    timeout_secs: float = 30

    # Engines
    verify: bool = True
    force: bool = False
    cache_dir: Path | None = None

    # Ray Serve
    replicas: tuple[int, int] | None = None
    """The least and the most. With None, the engines are in this process."""
    autoscaling: Sequence[str] = ()
    gpu_share: float | None = None
    cpu_share: float = 1
    ray_address: str | None = None

    # Lifetime
    exit_on_error: bool = True
    strict_readiness: bool = True
    exit_timeout_secs: float = 30
    log_verbose: int = 0
    log_file: Path | None = None

    @property
    def max_held_bytes(self) -> int:
        """The most that may wait in one model's queue, and the most that may be arriving at one front end."""
        return 16 * self.max_request_bytes
