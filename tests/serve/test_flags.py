"""The command line, with the flags and the environment of the servers that it stands in for."""

from pathlib import Path

import pytest

from graphkiln.cli import app
from graphkiln.errors import GraphkilnError
from graphkiln.serve import server
from graphkiln.serve.files.mirror import origin_of
from graphkiln.serve.settings import Address


@pytest.fixture
def settings_of(monkeypatch):
    def parse(line, **environment):
        seen = []
        monkeypatch.setattr(server, "serve", seen.append)
        for name in ("MODEL_NAME", "MODEL_BASE_PATH", "GRAPHKILN_ADDRESS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        app(["serve", *line.split()], standalone_mode=False)
        return seen[0]

    return parse


def ports(settings):
    return [address and address.port for address in (settings.http, settings.grpc, settings.metrics)]


def test_the_defaults_are_safe(settings_of):
    settings = settings_of("--model-repository models")
    assert [settings.http, settings.grpc, settings.metrics] == [
        Address("127.0.0.1", port) for port in (8000, 8001, 8002)
    ]
    assert (settings.model_control_mode, settings.allow_client_shm) == ("none", False)


def test_a_tritonserver_command_line(settings_of, caplog):
    settings = settings_of(
        "--model-store=/a --model-repository /b --strict-readiness=false --allow-grpc false --exit-on-error=True "
        "--model-control-mode=explicit --load-model=* --http-address=0.0.0.0 --log-verbose=1 "
        "--strict-model-config=false "
        "--backend-config=tensorflow,version=2 --backend-config=tensorflow,default-max-batch-size=16 "
        "--pinned-memory-pool-byte-size 0 --grpc-keepalive-permit-without-calls=true --disable-auto-complete-config",
        MODEL_NAME="unrelated",
    )
    assert settings.model_repository == [Path("/a"), Path("/b")] and settings.model_base_path is None
    assert (ports(settings), settings.http.host, settings.metrics.host) == ([8000, None, 8002], "0.0.0.0", "127.0.0.1")
    assert (settings.strict_readiness, settings.exit_on_error, settings.default_max_batch_size) == (False, True, 16)
    assert settings.grpc_options == ["grpc.keepalive_permit_without_calls=1"]
    assert "--pinned-memory-pool-byte-size" in caplog.text


@pytest.mark.parametrize(
    ("line", "environment", "expected", "base_path"),
    [
        ("--model_name=m --model_base_path=/m", {}, [None, 8500, None], "/m"),
        (
            "--port=9000 --rest_api_port=9001 --enable_batching --model_name m --model_base_path /m",
            {},
            [9001, 9000, None],
            "/m",
        ),
        ("--model_base_path=/m --model_name=m --enable_batching=true --metrics-port=7", {}, [None, 8500, 7], "/m"),
        ("", {"MODEL_NAME": "m"}, [8501, 8500, None], "/models/m"),
        ("--rest_api_port=0", {"MODEL_NAME": "m", "MODEL_BASE_PATH": "/b"}, [None, 8500, None], "/b/m"),
        ("--model_name=m --model_base_path=/m", {"MODEL_NAME": "model"}, [8501, 8500, None], "/m"),
    ],
)
def test_a_tensorflow_model_server_command_line(settings_of, line, environment, expected, base_path):
    settings = settings_of(line, **environment)
    assert (ports(settings), settings.model_name, settings.model_base_path) == (expected, "m", Path(base_path))


def test_urls_stay_urls(settings_of):
    settings = settings_of("s3://b/m --model-store=s3://minio:9000/b --model_config_file gs://b/models.config")
    places = [origin_of(settings.model), *settings.model_repository, settings.model_config_file]
    assert list(map(str, places)) == ["s3://b/m", "s3://minio:9000/b", "gs://b/models.config"]
    assert str(settings_of("", MODEL_NAME="m", MODEL_BASE_PATH="gs://b/models").model_base_path) == "gs://b/models/m"


def test_tritons_tls_flags_count_only_when_switched_on(settings_of):
    files = "model --grpc-server-cert=c --grpc-server-key=k --grpc-root-cert=r"
    assert settings_of(files).tls_certificate is None
    plain, mutual = settings_of(f"{files} --grpc-use-ssl=1"), settings_of(f"{files} --grpc-use-ssl-mutual=1")
    assert (plain.tls_key, plain.tls_client_ca, plain.tls_grpc_only) == (Path("k"), None, True)
    assert mutual.tls_client_ca == Path("r")


@pytest.mark.parametrize(
    "flag", ["--http-restricted-api=a:b=c", "--use_alts_credentials", "--allow-grpc=perhaps", "--model_base_path"]
)
def test_a_flag_that_we_cannot_honour_is_refused_by_name(settings_of, flag):
    with pytest.raises(GraphkilnError, match=flag.partition("=")[0]):
        settings_of(f"model {flag}")
