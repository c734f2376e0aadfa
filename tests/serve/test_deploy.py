"""The Dockerfile and KServe's manifests. No image is built: their command lines run in private namespaces instead."""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.serve import manual
from tests.serve.launch import Server
from tests.serve.test_flags import settings_of  # noqa: F401
from tests.support.paths import EXAMPLES, ROOT, SHARED

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
IMAGE_VARIABLES = dict(word.split("=") for word in re.search(r"^ENV (.*)", DOCKERFILE, re.MULTILINE)[1].split())
MANIFESTS = {path.stem: yaml.safe_load(path.read_text()) for path in (ROOT / "deploy/kserve").glob("*.yaml")}
[CONTAINER] = MANIFESTS["serving-runtime"]["spec"]["containers"]
PROBES = [CONTAINER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
SCHEMAS = SHARED / "kserve"

UNSHARE = ("unshare", "--map-root-user", "--net", "--mount", "sh", "-ec")
SET_UP = "ip link set lo up; mount -t tmpfs none /mnt; mkdir /mnt/models"
FETCH = (
    "import sys, urllib.request as r; print(r.urlopen(sys.argv[1], sys.stdin.buffer.read() or None).read().decode())"
)


def pod_arguments(service):
    """KServe fills in the service's name, and adds the service's arguments to the runtime's."""
    given = [*CONTAINER["args"], *service["spec"]["predictor"]["model"].get("args", ())]
    return [word.replace("{{.Name}}", service["metadata"]["name"]) for word in given]


@contextmanager
def container(volume, arguments, scratch):
    """Runs the entry point with `volume` at /mnt/models and a network of its own. Gives a function that asks it."""
    if subprocess.run(shlex.join([*UNSHARE, SET_UP]), shell=True, capture_output=True).returncode:
        pytest.skip("this user cannot make namespaces")
    script = f'{SET_UP}; mount --bind -o ro {shlex.quote(str(volume))} /mnt/models; exec "$@"'
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = IMAGE_VARIABLES | {"PATH": path, "XDG_CACHE_HOME": scratch, "CUDA_VISIBLE_DEVICES": ""}
    assert ENTRYPOINT[1:] == ["serve"]
    with Server(*arguments, ports=(), command=(*UNSHARE, script, "sh", ENTRYPOINT[0]), environment=variables) as server:

        def fetch(port, path, body=b""):
            inside = ["nsenter", f"--target={server.process.pid}", "--user", "--net", "--preserve-credentials"]
            command = [*inside, sys.executable, "-c", FETCH, f"http://127.0.0.1:{port}{path}"]
            return subprocess.run(
                command, input=body, stdout=subprocess.PIPE, check=True, env={"no_proxy": "*", **os.environ}
            ).stdout

        assert server.http.startswith("0.0.0.0:")
        yield fetch
    assert server.process.returncode == 0


def test_the_pods_command_line_serves_and_passes_its_probes(tmp_path):
    expected = np.load(EXAMPLES / "answers/shapes_tf2.npz")
    request = json.dumps({"instances": expected["picture"].tolist()}).encode()
    scraped = MANIFESTS["serving-runtime"]["spec"]["annotations"]
    with container(EXAMPLES / "models/shapes_tf2", pod_arguments(MANIFESTS["inference-service"]), tmp_path) as fetch:
        for probe in PROBES:
            fetch(probe["port"], probe["path"])
        reply = json.loads(fetch(8080, "/v1/models/shapes:predict", request))
        assert b'model="shapes"' in fetch(scraped["prometheus.kserve.io/port"], scraped["prometheus.kserve.io/path"])
    np.testing.assert_allclose(reply["predictions"], expected["probabilities"], atol=1e-6)


def test_the_manuals_docker_run_serves(tmp_path):
    _, published, _, volume, _, *arguments = manual.arguments("docker run", "")
    source, target, _ = volume.split(":")
    assert target == "/mnt/models"
    with container(ROOT / source, arguments, tmp_path) as fetch:
        port = published.rpartition(":")[2]
        assert b":3:triangle" in fetch(port, "/v2/models/shapes_tf1/infer", (EXAMPLES / "request.json").read_bytes())


@pytest.mark.parametrize(("name", "device"), [("inference-service", "auto"), ("inference-service-gpu", "cuda")])
def test_a_pod_listens_where_it_is_probed_and_has_time_to_drain(settings_of, name, device):  # noqa: F811
    service = MANIFESTS[name]
    settings = settings_of(" ".join(pod_arguments(service)), GRAPHKILN_ADDRESS=IMAGE_VARIABLES["GRAPHKILN_ADDRESS"])
    assert {str(settings.http)} == {f"0.0.0.0:{probe['port']}" for probe in PROBES}
    assert (settings.model_name, settings.load_options["device"]) == (service["metadata"]["name"], device)
    assert settings.exit_timeout_secs < service["spec"]["predictor"]["terminationGracePeriodSeconds"]
    assert service["spec"]["predictor"]["model"]["runtime"] == MANIFESTS["serving-runtime"]["metadata"]["name"]


def test_the_manuals_other_commands_name_what_exists():
    admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copied = [name for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.MULTILINE) for name in line.split()[:-1]]
    assert sorted(copied) == sorted(admitted) and all((ROOT / name).exists() for name in copied)
    text = "\n".join(manual.LINES)
    assert all((ROOT / name).is_file() for name in re.findall(r"--file(?:name)? (\S+)", text))
    assert all(f" AS {target}\n" in DOCKERFILE for target in re.findall(r"--target (\S+)", text))
    images = {CONTAINER["image"], MANIFESTS["inference-service-gpu"]["spec"]["predictor"]["model"]["image"]}
    assert images == set(re.findall(r"--tag (\S+)", text))


def schema(kind):
    """A generated class's fields, as types by their names in a manifest, and those that are required."""
    name = kind.lower()
    [path] = [path for path in SCHEMAS.glob("*_models/*.py") if path.stem.replace("_", "") == name][:1]
    text = path.read_text()
    types, names = (
        ast.literal_eval(re.search(rf"{key} = ({{.*?}})", text, re.DOTALL)[1])
        for key in ("openapi_types", "attribute_map")
    )
    required = re.findall(r"Invalid value for `(\w+)`, must not be `None`", text)
    return {names[field]: types[field] for field in types}, {names[field] for field in required}


def faults(value, kind, where):
    if inner := re.fullmatch(r"list\[(.*)\]|dict\(str, (.*)\)", kind):
        if not isinstance(value, list if inner[1] else dict):
            return [f"{where} is no {kind}"]
        items = enumerate(value) if inner[1] else value.items()
        return [fault for key, item in items for fault in faults(item, inner[1] or inner[2], f"{where}.{key}")]
    if kind in ("str", "int", "bool", "object"):
        return [] if kind in ("object", type(value).__name__) else [f"{where} is no {kind}"]
    fields, required = schema(kind)
    found = [f"{where}.{key} is unknown" for key in value.keys() - fields] + [
        f"{where} lacks {key}" for key in required - value.keys()
    ]
    return found + [
        fault for key in value.keys() & fields for fault in faults(value[key], fields[key], f"{where}.{key}")
    ]


@pytest.mark.skipif(not SCHEMAS.is_dir(), reason="the schema classes of KServe are not beside the project")
@pytest.mark.parametrize("name", sorted(MANIFESTS))
def test_a_manifest_fits_kserves_schema(name):
    manifest = MANIFESTS[name]
    kind = manifest["apiVersion"].removeprefix("serving.kserve.io/") + manifest["kind"]
    assert faults(manifest, kind, name) == []
    misspelt = yaml.safe_load(yaml.safe_dump(manifest).replace("periodSeconds", "period").replace("storageUri", "uri"))
    assert "is unknown" in faults(misspelt, kind, name)[0]
