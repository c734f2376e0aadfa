"""`graphkiln serve`."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from graphkiln.cli.options import Options, takes_model_options
from graphkiln.errors import InputError
from graphkiln.serve.files.store import location
from graphkiln.serve.flags import translate
from graphkiln.serve.settings import Address, ControlMode, Settings

_SOURCES = ("model", "model_repository", "model_base_path", "model_config_file")


class ServeCommand(TyperCommand):
    """Also takes the flags of tritonserver and tensorflow_model_server. Register `serve` with it as `cls`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        def has_model(arguments: list[str]) -> bool:
            parsed = self.make_parser(ctx).parse_args(list(arguments))[0]
            return any(isinstance(parsed.get(source), str | list) for source in _SOURCES)

        rest = super().parse_args(ctx, translate(args, has_model, os.environ))
        if ctx.params.get("replicas") and ctx.params.get("op_library"):
            raise InputError("--op-library cannot be given with --replicas, which would not have its code.")
        return rest


def _option(help: str, **keywords: Any) -> Any:
    return typer.Option(help=help, **keywords)


def _place(what: str) -> Any:
    return typer.Option(help=f"{what}: on disk, or at s3:// or gs://.", metavar="PATH")


def _port(what: str) -> Any:
    return typer.Option(help=f"The port for {what}; 0 takes a free one.", min=0, max=65535, metavar="N")


@takes_model_options
def serve(
    options: Options,
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A model, an engine or a folder of versions.")
    ] = None,
    model_name: Annotated[str | None, _option("The name for MODEL or --model-base-path.")] = None,
    model_repository: Annotated[list[str] | None, _place("A folder of models, as Triton has them")] = None,
    model_control_mode: Annotated[
        ControlMode, _option("Load at start only, on changes, or at clients' command.")
    ] = "none",
    load_model: Annotated[list[str] | None, _option("In explicit mode, a model to start with, or *.")] = None,
    repository_poll_secs: Annotated[float, _option("In poll mode, the time between polls.", min=0)] = 15,
    model_config_name: Annotated[str | None, _option("Prefer configs/NAME.pbtxt to config.pbtxt.")] = None,
    default_max_batch_size: Annotated[
        int | None, _option("For models whose config gives none.", min=0, max=2**20)
    ] = None,
    model_base_path: Annotated[str | None, _place("A folder of versions, as TF Serving has them")] = None,
    model_config_file: Annotated[str | None, _place("TF Serving's list of models")] = None,
    model_config_poll_secs: Annotated[float, _option("The time between readings of that list; 0 is never.")] = 0,
    version_poll_secs: Annotated[float, _option("The time between looks in a folder of versions; 0 is never.")] = 1,
    batching_parameters_file: Annotated[Path | None, _option("TF Serving's batching parameters.")] = None,
    per_model_batching_parameters: Annotated[bool, _option("Prefer a SavedModel's batching_params.pbtxt.")] = False,
    monitoring_config_file: Annotated[Path | None, _option("TF Serving's file naming a path for metrics.")] = None,
    warmup_records: Annotated[bool, _option("Replay a SavedModel's warm-up requests.")] = True,
    tensor_content: Annotated[bool, _option("Answer Predict in tensor_content, not in typed fields.")] = False,
    address: Annotated[str, _option("The address to listen on.", envvar="GRAPHKILN_ADDRESS")] = "127.0.0.1",
    allow_http: Annotated[bool, _option("Listen for HTTP.")] = True,
    http_address: Annotated[str | None, _option("In place of --address.")] = None,
    http_port: Annotated[int, _port("HTTP")] = 8000,
    allow_grpc: Annotated[bool, _option("Listen for gRPC.")] = True,
    grpc_address: Annotated[str | None, _option("In place of --address.")] = None,
    grpc_port: Annotated[int, _port("gRPC")] = 8001,
    grpc_option: Annotated[list[str] | None, _option("A gRPC channel argument.", metavar="KEY=VALUE")] = None,
    allow_metrics: Annotated[bool, _option("Give metrics a port of their own.")] = True,
    metrics_address: Annotated[str | None, _option("In place of --address.")] = None,
    metrics_port: Annotated[int, _port("metrics")] = 8002,
    workers: Annotated[int, _option("Processes that parse requests; 0 leaves it to the engines'.", min=0, max=64)] = 0,
    replicas: Annotated[
        str | None, _option("Run the engines on Ray Serve, in N replicas or a range.", metavar="N|N..M")
    ] = None,
    autoscaling: Annotated[list[str] | None, _option("A setting of Ray Serve's.", metavar="KEY=VALUE")] = None,
    gpu_share: Annotated[float | None, _option("The part of a GPU for a replica; by default 1.", min=0, max=1)] = None,
    cpu_share: Annotated[float, _option("The cores that Ray counts for a replica.", min=0)] = 1,
    ray_address: Annotated[str | None, _option("A Ray cluster to join; by default a private one is started.")] = None,
    token_file: Annotated[Path | None, _option("A file with the bearer token that clients must send.")] = None,
    tls_certificate: Annotated[Path | None, _option("The server's certificate chain, as PEM.")] = None,
    tls_key: Annotated[Path | None, _option("Its private key.")] = None,
    tls_client_ca: Annotated[Path | None, _option("Admit only clients whose certificates this signed.")] = None,
    tls_grpc_only: Annotated[bool, _option("Leave HTTP and metrics unencrypted.")] = False,
    ssl_config_file: Annotated[Path | None, _option("TF Serving's file of certificates, for gRPC.")] = None,
    allow_client_shm: Annotated[bool, _option("Let clients name tensors in /dev/shm.")] = False,
    max_request_bytes: Annotated[int, _option("The largest request, also once decompressed.", min=1)] = 64 << 20,
    max_queue_size: Annotated[int, _option("The most requests that may wait for a model.", min=1)] = 1024,
    timeout_secs: Annotated[float, _option("The longest wait for a body, and in a queue.", min=0.001)] = 30,
    verify: Annotated[bool, _option("Compare a GPU or 16-bit engine with its model before serving it.")] = True,
    force: Annotated[bool, typer.Option("--force", help="Serve a broken model, or an engine that fails.")] = False,
    cache: Annotated[bool, _option("Keep built engines on disk.")] = True,
    cache_dir: Annotated[Path | None, _option("Where; by default ~/.cache/graphkiln/engines.")] = None,
    exit_on_error: Annotated[bool, _option("Stop if a model cannot be loaded at the start.")] = True,
    strict_readiness: Annotated[bool, _option("Be ready only while all the models of the start serve.")] = True,
    exit_timeout_secs: Annotated[float, _option("The longest wait for requests in flight when stopping.", min=0)] = 30,
    log_verbose: Annotated[int, _option("1 logs where each request's time went.", metavar="N")] = 0,
    log_file: Annotated[Path | None, _option("Log here, and not to standard error.")] = None,
) -> None:
    """Serve models to Triton and TF Serving clients.

    The flags of tritonserver and tensorflow_model_server are accepted too.
    """
    given = dict(locals())
    from graphkiln.serve.files.mirror import local_path
    from graphkiln.serve.server import serve

    same_name = {name: given[name] for name in Settings.__dataclass_fields__ if given.get(name) is not None}
    listeners: dict[str, Any] = {
        name: Address((given[f"{name}_address"] or address).strip("[]"), given[f"{name}_port"])
        for name in ("http", "grpc", "metrics")
        if given[f"allow_{name}"]
    }
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (it never raises)
    derived: dict[str, Any] = {
        "model": local_path(location(model)) if model else None,
        "model_base_path": location(model_base_path) if model_base_path else None,
        "model_config_file": location(model_config_file) if model_config_file else None,
        "model_repository": [location(text) for text in model_repository or ()],
        "load_options": options,
        "replicas": None if replicas is None else _read_replicas(replicas),
        "grpc_options": grpc_option or (),
        "token": _read_token(token_file) if token_file else None,
        "cache_dir": (cache_dir or cache_home / "graphkiln" / "engines") if cache else None,
    }
    serve(Settings(**same_name | listeners | derived))


def _read_replicas(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})(?:\.\.(\d{1,6}))?", text)
    least, most = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= least <= most:
        raise InputError(f"--replicas is {text!r}, but must be 1 or more, or a range such as 1..4.")
    return least, most


def _read_token(path: Path) -> str:
    from graphkiln.serve.files.config import read_text

    if not (token := read_text(path).strip()) or not (token.isascii() and token.isprintable()):
        raise InputError(f"{path} must hold a token: one line of ASCII.")
    return token
