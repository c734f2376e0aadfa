"""Repositories, configs and the engine cache."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import graphkiln
from graphkiln.cli.serve import _read_token
from graphkiln.errors import GraphkilnError, ModelError, UnsupportedError
from graphkiln.serve.core.catalog import Catalog, Entry
from graphkiln.serve.core.ensemble import assemble
from graphkiln.serve.core.version import load_version
from graphkiln.serve.files import cache, models_config
from graphkiln.serve.files.cache import load_engine
from graphkiln.serve.files.layout import Home, Source, read_sources, repository_homes
from graphkiln.serve.settings import Settings
from graphkiln.signature import ShapeRange
from tests.serve import models
from tests.support.paths import EXAMPLES

SETTINGS = Settings(load_options={"device": "cpu"})


def sources(folder, origin="repository", settings=SETTINGS):
    return read_sources(Home(folder.name, folder, origin), settings)


def load(folder, origin="repository", settings=SETTINGS):
    return load_version(0, sources(folder, origin, settings)[0], settings, print)


@pytest.fixture
def shapes(tmp_path):
    return shutil.copytree(EXAMPLES / "models/shapes_tf1", tmp_path / "shapes_tf1")


@pytest.mark.parametrize(
    ("folders", "origin", "policy", "served"),
    [
        (["1", "2", "10", "notes", ".3"], "repository", "", ["10"]),
        (["1", "2", "10"], "repository", "latest { num_versions: 2 }", ["10", "2"]),
        (["1", "2", "10"], "repository", "specific { versions: [1, 10] }", ["10", "1"]),
        (["01", "02"], "repository", "all {}", ["02", "01"]),
        (["1", "02"], "repository", "", ["1"]),
        (["1", "02"], "base path", "", ["02"]),
    ],
)
def test_which_versions_are_served(tmp_path, folders, origin, policy, served):
    for name in folders:
        (tmp_path / name).mkdir()
    (tmp_path / "config.pbtxt").write_text(f"version_policy {{ {policy} }}")
    assert [(each.path.name, each.version) for each in sources(tmp_path, origin)] == [
        (name, int(name)) for name in served
    ]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"shapes_tf1"', '"other"', "must be that of its folder"),
        ("tensorflow_graphdef", "onnxruntime_onnx", "TensorFlow models only"),
        ("tensorflow_graphdef", "tensorflow_savedmodel", "holds no model"),
        ("max_batch_size: 8", "max_batch: 8", 'config.pbtxt:3:1 .* no field named "max_batch"'),
        ("max_batch_size: 8", "sequence_batching {}", "'sequence_batching', which graphkiln does not support"),
        ("max_batch_size: 8", 'default_model_filename: "../../model"', "outside"),
        ("labels.txt", "../labels.txt", "outside"),
        ("labels.txt", "absent.txt", "Cannot read .*absent.txt"),
        ('"picture"', '"pictur"', "no node 'pictur'"),
        ("TYPE_FP32", "TYPE_FP16", "must be TYPE_FP32"),
        ("[8, 8]", "[8, 9]", r"\[\?, 8, 8\] in the model, but \[\?, 8, 9\] in its config"),
        (
            "max_batch_size: 8",
            'model_warmup { name: "w" inputs { key: "x" value {} } }',
            "warm-up 'w' gives the inputs 'x'",
        ),
    ],
)
def test_a_faulty_config_is_refused_by_name(shapes, old, new, words):
    config = shapes / "config.pbtxt"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(GraphkilnError, match=words):
        load(shapes)


def test_files_saved_on_windows_and_with_spaces_at_the_ends_of_lines(shapes):
    for name in ("config.pbtxt", "labels.txt"):
        text = (shapes / name).read_text().replace("\n", " \n")
        (shapes / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert sources(shapes)[0].labels["probabilities"][:4] == ["square", "plus", "cross", "triangle"]


@pytest.mark.parametrize(
    ("encoding", "newline", "ending"), [("utf-8-sig", "\r\n", "\n \n"), ("utf-8", "\r", "\n"), ("utf-8", "\n", "")]
)
def test_tensorflow_servings_files_and_a_token_however_they_were_saved(tmp_path, encoding, newline, ending):
    def saved(text):
        (tmp_path / "file").write_text(text + ending, encoding=encoding, newline=newline)
        return tmp_path / "file"

    listed = saved('# ours\nmodel_config_list {\n  config { name: "café" base_path: "/a" }\n}')
    assert models_config.configured_homes(Settings(model_config_file=listed)) == [Home("café", Path("/a"), "base path")]
    settings = Settings(batching_parameters_file=saved("# ours\nmax_batch_size {\n  value: 7\n}"))
    source = Source(None, 1, "base path", tmp_path, tmp_path)
    assert models_config.batching_parameters(source, settings).max_batch_size.value == 7
    assert _read_token(saved("sesame")) == "sesame"


def test_a_label_file_that_is_empty_or_not_utf8_is_refused(shapes):
    for content, words in ((b"\r\n", "is empty"), ("square".encode("utf-16"), "is not UTF-8")):
        (shapes / "labels.txt").write_bytes(content)
        with pytest.raises(ModelError, match=f"labels.txt {words}"):
            sources(shapes)


def test_stray_files_at_every_level_change_nothing(tmp_path):
    repository = shutil.copytree(EXAMPLES / "models", tmp_path / "models")
    folders = [repository, *(path for path in repository.rglob("*") if path.is_dir())]
    for folder in folders:
        (folder / "README").write_text("Ours.")
    before = [sources(repository / name) for name in ("shapes_tf1", "shapes_tf2")]
    for folder in folders:
        for name in [".DS_Store", "Thumbs.db", *(f"._{path.name}" for path in folder.iterdir())]:
            (folder / name).write_bytes(b"\0\5\x16\7\xff")
        for name in ("__MACOSX", ".ipynb_checkpoints", "lost+found", "$RECYCLE.BIN", "@eaDir"):
            (folder / name / "9").mkdir(parents=True)
            (folder / name / "config.pbtxt").write_text("broken {")
    homes = repository_homes([repository])
    assert [read_sources(home, SETTINGS) for home in homes] == before
    assert [load(home.path).servable.version for home in homes] == [1, 1]


@pytest.mark.parametrize("mounted", [".", "shapes_tf1", "shapes_tf1/1"])
def test_a_volume_that_kubernetes_makes_of_links(tmp_path, mounted):
    repository = tmp_path / "models"
    shutil.copytree(EXAMPLES / "models/shapes_tf1", repository / "shapes_tf1")
    volume, names = repository / mounted, [path.name for path in (repository / mounted).iterdir()]
    (volume / "..2031_01_01").mkdir()
    (volume / "..data").symlink_to("..2031_01_01")
    for name in names:
        (volume / name).rename(volume / "..data" / name)
        (volume / name).symlink_to(f"..data/{name}")
    [home] = repository_homes([repository])
    assert load(home.path).servable.labels["probabilities"][3] == "triangle"


def test_an_input_of_unknown_rank_may_be_a_scalar(tmp_path):
    inputs = {"x": ("float32", [None, 2]), "keep": ("float32", None)}
    models.write_graph(tmp_path, "scaled", inputs, lambda tf, x, keep: {"y": x * keep})
    given = {"x": np.ones((3, 2), np.float32), "keep": np.array(0.5, np.float32)}
    assert load(tmp_path / "scaled").servable.interface.to_model(given)["keep"].shape == ()


def test_a_built_engine_is_a_version(shapes, pictures):
    (shapes / "2").mkdir()
    graphkiln.load(shapes / "1/model.graphdef", device="cpu").save(shapes / "2/model.engine")
    servable = load(shapes).servable
    assert (servable.version, servable.platform, servable.interface.max_batch_size) == (2, "tensorflow_graphdef", 8)


def test_every_batch_size_is_prepared_before_serving_with_the_sizes_that_the_config_fixes(tmp_path, monkeypatch):
    prepared = []
    monkeypatch.setattr(graphkiln.Engine, "prepare", lambda self, ranges=None: prepared.append(ranges))
    config = 'max_batch_size: 16 input { name: "x" dims: 25 }'
    models.write_graph(tmp_path, "free", {"x": ("float32", [None, None])}, lambda tf, x: {"y": x + 1}, config)
    load(tmp_path / "free")
    assert prepared == [{"x": ShapeRange.parse("1..16x25")}, None]


def test_warm_up_requests_from_the_config_are_run(shapes):
    warm = 'model_warmup { batch_size: 2 inputs { key: "picture" value { dims: [8, 8] input_data_file: "one" } } }'
    (shapes / "config.pbtxt").write_text((shapes / "config.pbtxt").read_text() + warm)
    (shapes / "warmup").mkdir()
    (shapes / "warmup/one").write_bytes(bytes(8 * 8 * 4))
    assert load(shapes).servable.version == 1
    (shapes / "warmup/one").write_bytes(bytes(8))
    with pytest.raises(ModelError, match=r"warm-up request fails.*has 8 bytes"):
        load(shapes)


def test_warm_up_records_are_replayed(model_files, tmp_path):
    import tensorflow as tf
    from tensorflow_serving.apis import prediction_log_pb2 as log

    saved_model = shutil.copytree(model_files / "half/02", tmp_path / "half/1")
    (records := saved_model / "assets.extra/tf_serving_warmup_requests").parent.mkdir()

    def load_with(name):
        with tf.io.TFRecordWriter(str(records)) as writer:
            request = {"inputs": {name: tf.make_tensor_proto([[1.0]])}}
            writer.write(log.PredictionLog(predict_log={"request": request}).SerializeToString())
        return load(tmp_path / "half", "base path")

    assert load_with("x").servable.methods.keys() == {"serving_default", "pair", "echo", "total"}
    with pytest.raises(ModelError, match=r"warm-up request fails\. Unknown input 'z'"):
        load_with("z")
    records.write_bytes(records.read_bytes()[:-3])
    with pytest.raises(ModelError, match="is damaged"):
        load(tmp_path / "half", "base path")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('value: "middle" } }\n}', 'value: "other" } }\n}', "takes 'middle', which nothing before it gives"),
        ('key: "x"', 'key: "z"', "has the keys 'z', but that model takes 'x'"),
        ('"first" data_type: TYPE_FP32', '"first" data_type: TYPE_INT32', "'first' has type int32"),
        ('value: "last"', 'value: "lost"', "No step gives the output 'last'"),
    ],
)
def test_a_faulty_ensemble_is_refused_by_name(model_files, tmp_path, old, new, words):
    members = {name: Entry({1: load(model_files / "repository" / name).servable}) for name in ("add", "plus")}
    (tmp_path / "config.pbtxt").write_text(models.ENSEMBLE.replace(old, new))
    with pytest.raises(ModelError, match=words):
        assemble(0, sources(tmp_path)[0], Catalog(members))


def test_the_cache_goes_by_content(tmp_path, monkeypatch):
    opened, real_load = [], graphkiln.load
    monkeypatch.setattr(
        graphkiln, "load", lambda path, **rest: opened.append(path.suffix) or real_load(path, **rest), False
    )

    def answer(path):
        opened.clear()
        engine = load_engine(path, {"device": "cpu"}, lambda engine: engine, tmp_path / "cache")
        return engine.run({"x": [[0, 0]]})["y"][0, 0], opened.copy()

    one, copy, two = (
        models.write_plus(tmp_path, name, offset) for name, offset in [("one", 1), ("copy", 1), ("two", 2)]
    )
    assert answer(one) == (1, [".graphdef"])
    assert answer(copy) == (1, [".engine"])
    [entry] = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert answer(one) == (1, [".engine", ".graphdef"])
    one.write_bytes(two.read_bytes())
    assert answer(one) == (2, [".graphdef"])


def test_the_cache_tells_options_and_versions_of_graphkiln_apart(tmp_path, monkeypatch):
    model = models.write_graph(tmp_path, "two", {"x": ("float32", [None])}, lambda tf, x: {"a": x + 1, "b": x + 2})

    def outputs(*names):
        options = {"device": "cpu", "outputs": list(names)}
        return list(load_engine(model, options, lambda engine: engine, tmp_path / "cache").outputs)

    assert [outputs("a"), outputs("b"), outputs("a")] == [["a"], ["b"], ["a"]]
    assert len(list((tmp_path / "cache").iterdir())) == 2
    monkeypatch.setattr(cache, "_own_code", lambda: "newer")
    assert outputs("a") == ["a"] and len(list((tmp_path / "cache").iterdir())) == 3


def test_a_changed_vocabulary_beside_a_graph_is_a_changed_model(tmp_path):
    def greet(tf, x):
        return {"y": x + tf.read_file("/training/word.txt")}

    model = models.write_graph(tmp_path, "greeter", {"x": ("string", [None])}, greet)
    for word in (b"one", b"other"):
        [before] = sources(tmp_path / "greeter")
        model.with_name("word.txt").write_bytes(word)
        engine = load_engine(model, {"device": "cpu"}, lambda engine: engine, tmp_path / "cache")
        assert before.has_changed() and engine.run({"x": [b"an "]})["y"].tolist() == [b"an " + word]


def test_batching_parameters_set_the_largest_batch(model_files, tmp_path):
    (tmp_path / "batching").write_text("max_batch_size { value: 7 } allowed_batch_sizes: [1, 7]")
    settings = Settings(load_options={"device": "cpu"}, batching_parameters_file=tmp_path / "batching")
    assert load(model_files / "half", "base path", settings).servable.interface.max_batch_size == 7


@pytest.mark.parametrize("fields", ['base_path: "hdfs://cluster/a"', 'base_path: "/a" logging_config {}'])
def test_what_we_lack_in_a_list_of_models_is_refused(tmp_path, fields):
    (tmp_path / "list").write_text(f'model_config_list {{ config {{ name: "a" {fields} }} }}')
    with pytest.raises(UnsupportedError, match=re.escape("'a'")):
        models_config.configured_homes(Settings(model_config_file=tmp_path / "list"))
