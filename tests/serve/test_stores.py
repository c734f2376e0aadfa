"""Models in object storage. S3 is a server that these tests start, and Google's store is one in memory."""

import itertools
import json
import os
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

import boto3
import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import ThreadedMotoServer

from graphkiln.errors import GraphkilnError, InputError, ModelError, UnsupportedError
from graphkiln.serve.core.version import load_version
from graphkiln.serve.files import mirror, models_config
from graphkiln.serve.files.layout import lone_home, read_sources, repository_homes, require_whole_rewrite
from graphkiln.serve.files.store import Url, location
from graphkiln.serve.settings import Settings
from tests.serve import manual
from tests.serve.launch import FREE_PORTS, Server, wait_for
from tests.support.paths import EXAMPLES, GRAPH_DEF, SAVED_MODEL

SETTINGS = Settings(load_options={"device": "cpu"})


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Bucket:
    def __init__(self, host, name):
        self.client, self.name, self.url = boto3.client("s3"), name, f"s3://{host}/{name}"
        self.client.create_bucket(Bucket=name)

    def put(self, prefix, objects):
        for key, content in objects.items():
            self.client.put_object(Bucket=self.name, Key=f"{prefix}{key}", Body=content)

    def delete(self, prefix):
        for entry in self.client.list_objects_v2(Bucket=self.name, Prefix=prefix)["Contents"]:
            self.client.delete_object(Bucket=self.name, Key=entry["Key"])


@pytest.fixture(scope="module", autouse=True)
def host():
    """Whatever a test does, no client finds real credentials, a real endpoint or a metadata service."""
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    address = "{}:{}".format(*server.get_host_and_port())
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "S3_"))]:
            patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, os.devnull)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(mirror, "_SETTLE_SECS", 0)
        yield address
    server.stop()


@pytest.fixture
def bucket(host):
    return Bucket(host, f"bucket-{os.urandom(4).hex()}")


@pytest.fixture(scope="module")
def manuals_bucket(host):
    bucket = Bucket(host, "bucket")
    bucket.put("models/", contents(EXAMPLES / "models"))
    return bucket


def only_home(url):
    [home] = repository_homes([location(url)])
    return home


def copied(home):
    return sorted(contents(home.path))


def load(home):
    return load_version(0, read_sources(home, SETTINGS)[0], SETTINGS, print)


def test_a_repository_is_served_and_followed_through_a_slow_upload(manuals_bucket, pictures, tmp_path):
    def index():
        return {(row["name"], row.get("version")): row for row in server.post("/v2/repository/index")[1]}

    def version():
        status, reply = server.post("/v2/models/shapes_tf1/infer", (EXAMPLES / "request.json").read_bytes())
        assert status == 200 and reply["outputs"][0]["data"][0].endswith(":3:triangle")
        return reply["model_version"]

    bucket, arguments = manuals_bucket, manual.arguments("graphkiln serve", "s3://bucket/models ")
    with Server(*arguments, "--repository-poll-secs=0.1", "--device=cpu", environment={"TMPDIR": tmp_path}) as server:
        answer = server.infer("shapes_tf1", {"picture": pictures["picture"]})["probabilities"]
        np.testing.assert_allclose(answer, pictures["probabilities"], atol=1e-6)

        bucket.put("models/shapes_tf1/2/", {"vocabulary.txt": b"first"})
        reason = wait_for(lambda: index().get(("shapes_tf1", "2"), {}).get("reason"))
        assert "s3://bucket/models/shapes_tf1/2 holds no model" in reason and version() == "1"
        bucket.put("models/shapes_tf1/2/", {"model.graphdef": GRAPH_DEF.read_bytes()})
        wait_for(lambda: version() == "2")

        bucket.delete("models/shapes_tf1/")
        wait_for(lambda: server.get("/v2/models/shapes_tf1")[0] == 404)
        assert server.get("/v2/models/shapes_tf2/ready")[0] == 200 and "Traceback" not in server.log
        wait_for(lambda: not list(tmp_path.rglob("*.graphdef")))
    assert not list(tmp_path.glob("graphkiln*"))


def test_tensorflow_servings_base_path_and_variables(manuals_bucket, host):
    expected = np.load(EXAMPLES / "answers/shapes_tf2.npz")
    arguments = [*manual.arguments("graphkiln serve", "--model_base_path=s3"), *FREE_PORTS, "--device=cpu"]
    with socket.create_server(("127.0.0.1", 0)) as unused:
        elsewhere = f"http://127.0.0.1:{unused.getsockname()[1]}"
    environment = {"S3_ENDPOINT": host, "S3_USE_HTTPS": "0", "AWS_ENDPOINT_URL": elsewhere}
    with Server(*arguments, environment=environment) as server:
        status, reply = server.post("/v1/models/shapes:predict", {"instances": expected["picture"].tolist()})
    assert status == 200, json.dumps(reply)
    np.testing.assert_allclose(reply["predictions"], expected["probabilities"], atol=1e-6)


def test_only_what_is_served_is_fetched_and_only_once(bucket):
    bucket.put("shapes_tf1/", contents(EXAMPLES / "models/shapes_tf1"))
    bucket.put("shapes_tf1/", {"7/model.graphdef": GRAPH_DEF.read_bytes(), "training/events": b"large"})
    home = only_home(bucket.url)
    [first] = read_sources(home, SETTINGS)
    assert copied(home) == ["7/model.graphdef", "config.pbtxt", "labels.txt"]
    assert read_sources(home, SETTINGS) == [first]

    bucket.put("shapes_tf1/", {"labels.txt": b"SQUARE\nplus\ncross\ntriangle\n"})  # of the same size
    bucket.delete("shapes_tf1/7/")
    [second] = read_sources(home, SETTINGS)
    assert (second.version, second.labels["probabilities"][0]) == (1, "SQUARE")
    assert copied(home) == ["1/model.graphdef", "config.pbtxt", "labels.txt"]


def test_no_part_of_a_saved_model_is_served_without_the_rest(bucket):
    files = contents(SAVED_MODEL)
    del files["fingerprint.pb"]
    home = models_config.configured_homes(Settings(model_base_path=location(f"{bucket.url}/m")))[0]
    for part in itertools.chain(itertools.combinations(files, 1), itertools.combinations(files, 2)):
        bucket.put("m/1/", {key: files[key] for key in part})
        with pytest.raises(ModelError):
            load(home)
        bucket.delete("m/")
    bucket.put("m/1/", files)
    assert load(home).servable.version == 1


def test_a_saved_model_that_is_written_over_waits_for_all_of_its_parts(bucket):
    files = contents(SAVED_MODEL)
    bucket.put("m/1/", files)
    home = only_home(bucket.url)
    [old] = read_sources(home, SETTINGS)
    time.sleep(3)  # S3 keeps whole seconds.
    bucket.put("m/1/", {"saved_model.pb": files.pop("saved_model.pb")})
    [mixed] = read_sources(home, SETTINGS)
    with pytest.raises(
        ModelError, match=r"saved_model\.pb has been written over, but variables/variables\.index has not"
    ):
        require_whole_rewrite(old, mixed)
    later = replace(home, path=mirror.local_path(location(f"{bucket.url}/m"), "another server"))
    [started_halfway] = read_sources(later, SETTINGS)
    bucket.put("m/1/", files)  # with the same content, as a part that training has not changed
    require_whole_rewrite(old, read_sources(home, SETTINGS)[0])
    require_whole_rewrite(started_halfway, read_sources(later, SETTINGS)[0])


def test_an_object_that_is_replaced_as_it_is_fetched_is_fetched_again(bucket, monkeypatch):
    def download_and_replace(url, path):
        download(url, path)
        bucket.put("m/1/", {"model.graphdef": b"new"})

    download = mirror.download
    monkeypatch.setattr(mirror, "download", download_and_replace)
    bucket.put("m/1/", {"model.graphdef": b"old"})
    assert read_sources(only_home(bucket.url), SETTINGS)[0].path.read_bytes() == b"new"


def test_no_key_leads_out_of_the_copy_and_markers_of_folders_are_no_files(bucket, tmp_path, caplog):
    strays = ["m/1/../../escaped", f"m/1/{'../' * 12}{tmp_path}/escaped", f"m/1/{tmp_path}/escaped", f"m/1/{'n' * 300}"]
    markers = [
        "m",
        "m/",
        "m/1",
        "m/1/",
        "m/1_$folder$",
        "m/1/empty/",
        "../1/model.graphdef",
        "__MACOSX/m/._1",
        "README",
    ]
    bucket.put("models/", dict.fromkeys(strays, b"stray") | dict.fromkeys(markers, b""))
    bucket.put("models/m/1/", {"model.graphdef": GRAPH_DEF.read_bytes(), "a [b]*?.txt": b"odd"})
    bucket.put("models/", {"m2": b"an object whose key begins alike"})
    home = only_home(f"{bucket.url}/models/")
    assert load(home).servable.version == 1
    assert sorted(contents(home.path.parent)) == ["m/1/a [b]*?.txt", "m/1/model.graphdef"]
    assert not list(tmp_path.iterdir()) and caplog.text.count("Passing over") == len(strays)


@pytest.mark.parametrize(
    ("key", "origin"),
    [("shapes_tf1", "base path"), ("shapes_tf1/1/model.graphdef", "lone"), ("shapes_tf2/1/model.savedmodel/", "lone")],
)
def test_a_lone_model(bucket, key, origin):
    bucket.put("", contents(EXAMPLES / "models"))
    home = lone_home(mirror.local_path(location(f"{bucket.url}/{key}")), "shapes")
    assert (home.origin, list(load(home).servable.interface.signature.inputs)) == (origin, ["picture"])


def test_a_list_of_models_in_a_bucket_may_name_one_folder_twice(bucket):
    entry = 'config { name: "%s" base_path: "%s/m" model_version_policy { specific { versions: %d } } }'
    entries = [entry % ("stable", bucket.url, 1), entry % ("canary", bucket.url, 2)]
    bucket.put("", {"models.config": f"model_config_list {{ {' '.join(entries)} }}"})
    bucket.put("m/", {"1/saved_model.pb": b"one", "2/saved_model.pb": b"two"})
    homes = models_config.configured_homes(Settings(model_config_file=location(f"{bucket.url}/models.config")))
    sources = [source for home in homes for source in read_sources(home, SETTINGS)]
    assert [(source.path / "saved_model.pb").read_bytes() for source in sources] == [b"one", b"two"]


@pytest.mark.parametrize(
    "path", ["s3://b/models2/m", "s3://c/models/m", "s3://127.0.0.1:1/b/models/m", "gs://b/models/m", "/b/models"]
)
def test_a_clients_list_cannot_name_another_place(path):
    def homes(base_path):
        listed = {"config": [{"name": "m", "base_path": base_path}]}
        config = models_config.serving.ModelServerConfig(model_config_list=listed)
        return models_config.listed_homes(config, [location("s3://b/models"), Path("/elsewhere")])

    assert [home.name for home in homes("s3://b/models/m")] == ["m"]
    with pytest.raises(InputError, match="outside the folders"):
        homes(path)


def test_google_cloud_storage(monkeypatch):
    class Google(MemoryFileSystem):
        protocol, cachable = "gs", False
        store, pseudo_dirs = {}, [""]

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", Google)
    Google().pipe({f"bucket/models/{key}": content for key, content in contents(EXAMPLES / "models").items()})
    homes = repository_homes([location("gs://bucket/models")])
    assert [load(home).servable.name for home in homes] == ["shapes_tf1", "shapes_tf2"]
    with pytest.raises(ModelError, match="there is no bucket 'other'"):
        repository_homes([location("gs://other/models")])


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("s3://bucket//a/b/", Url("s3", "bucket/a/b")),
        ("s3://minio.local:9000/bucket", Url("s3", "bucket", "http://minio.local:9000")),
        ("s3://https://minio:9000/bucket/a", Url("s3", "bucket/a", "https://minio:9000")),
        ("gs://bucket/a", Url("gs", "bucket/a")),
    ],
)
def test_urls(text, url):
    assert location(text) == url == location(str(url))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("as://account/container", "but not as://"),
        ("s3://", "Write it as s3://BUCKET/FOLDER or"),
        ("s3://minio:9000", "Write it as"),
        ("gs://bucket/a/../b", "with no '.' or '..'"),
        ("s3://key:secret@bucket/a", "^(?!.*secret@).*cannot hold credentials"),
    ],
)
def test_a_faulty_url_is_refused(text, words):
    with pytest.raises(GraphkilnError, match=words):
        location(text)


def test_what_is_missing_is_named(bucket, host):
    absent = Settings(model_base_path=location(f"s3://{host}/absent/m"))
    with pytest.raises(ModelError, match="there is no bucket 'absent'"):
        read_sources(models_config.configured_homes(absent)[0], SETTINGS)
    with pytest.raises(ModelError, match="there is no bucket 'absent'"):
        only_home(f"s3://{host}/absent")
    with pytest.raises(ModelError, match=f"{bucket.url}/typo: nothing is stored there"):
        only_home(f"{bucket.url}/typo")
    with pytest.raises(ModelError, match=f"{bucket.url}/typo: nothing is stored there"):
        lone_home(mirror.local_path(location(f"{bucket.url}/typo")), None)
    with pytest.raises(ModelError, match=f"{bucket.url}/typo: nothing is stored there"):
        models_config.configured_homes(Settings(model_config_file=location(f"{bucket.url}/typo")))


def test_no_credentials(bucket, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "cachable", False)
    with pytest.raises(ModelError, match=r"Unable to locate credentials\. Set AWS_ACCESS_KEY_ID"):
        only_home(bucket.url)


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_missing_extra_gives_the_command_that_adds_it(monkeypatch, scheme, package):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(UnsupportedError, match=f"pip install .*{package}"):
        only_home(f"{scheme}://bucket/models")


def test_a_store_that_cannot_be_reached_is_an_error_and_costs_no_files(bucket, monkeypatch):
    bucket.put("m/1/", {"model.graphdef": b"kept"})
    home = only_home(f"s3://{bucket.name}")
    before = read_sources(home, SETTINGS)
    with monkeypatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("S3_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(ModelError, match=f"Cannot read s3://{bucket.name}/m: Could not connect"):
            read_sources(home, SETTINGS)
    assert read_sources(home, SETTINGS) == before
