"""Tables as models really set them up, and the files that they may read."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import graphkiln
from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.signature import STRING
from tests.support.answers import assert_same
from tests.support.graphs import tensorflow_answers, trace
from tests.support.sessions import session

tf = pytest.importorskip("tensorflow")
v1, Column = tf.compat.v1, tf.lookup.TextFileIndex

WORDS = np.array([b"b", b"?", "é".encode(), b"a"], STRING)


def run(engine, *arrays):
    return list(engine.run(dict(zip(engine.inputs, arrays, strict=True))).values())


def both_engines(model, tmp_path, **options):
    """The model's engine, and the same from a file once the model is gone."""
    engine = graphkiln.load(model, device="cpu", **options)
    engine.save(tmp_path / "saved.engine")
    shutil.rmtree(model)
    return engine, graphkiln.load(tmp_path / "saved.engine", device="cpu")


def from_file(path, key=(tf.string, Column.WHOLE_LINE), value=(tf.int64, Column.LINE_NUMBER), **options):
    initializer = tf.lookup.TextFileInitializer(str(path), *key, *value, **options)
    return v1.lookup.StaticHashTable(initializer, tf.zeros([], value[0]))


def looking_up(path, **options):
    """A function that fills its table before it reads it."""

    def function(keys):
        table = from_file(path, **options)
        with tf.control_dependencies([table.initializer]):
            return table.lookup(keys)

    return function


@pytest.mark.parametrize("collection", ["saved_model_main_op", "legacy_init_op"])
def test_a_main_op_fills_a_table_of_labels_from_an_asset(tmp_path, collection):
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    with session() as opened:
        scores = v1.placeholder(tf.float32, [None, 3])
        table = from_file(tmp_path / "labels.txt", (tf.int64, Column.LINE_NUMBER), (tf.string, Column.WHOLE_LINE))
        signature = v1.saved_model.predict_signature_def({"scores": scores}, {"y": table.lookup(tf.argmax(scores, 1))})
        unrelated = tf.py_function(lambda: 0, [], tf.int32)
        v1.add_to_collection(collection, tf.group(v1.tables_initializer(), unrelated))
        builder = v1.saved_model.Builder(str(tmp_path / "m"))
        assets = v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS)
        builder.add_meta_graph_and_variables(opened, ["serve"], {"serving_default": signature}, assets)
        builder.save()
    (tmp_path / "labels.txt").unlink()
    for engine in both_engines(tmp_path / "m", tmp_path):
        assert run(engine, np.eye(3, dtype=np.float32)[[1, 2, 0]])[0].tolist() == [b"dog", b"", b"cat"]


def test_a_saved_model_keeps_its_assets_and_restores_its_mutable_tables(tmp_path):
    (tmp_path / "words.txt").write_bytes("a\nb\né\n".encode())
    model = tf.Module()
    lines = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    model.ids = tf.lookup.StaticVocabularyTable(lines, 3)
    model.scores = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, [0.0, 0.0])
    model.scores.insert(tf.constant(WORDS[:1]), np.float32([[1, 2]]))
    model.dense = tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, b"", b"$", 8)
    model.dense.insert(tf.constant([b"a", b"b"]), np.int64([7, 8]))
    model.dense.remove(tf.constant([b"a"]))
    model.note = tf.saved_model.Asset(str(tmp_path / "words.txt"))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def serve(words):
        found = {name: getattr(model, name).lookup(words) for name in ("dense", "ids", "scores")}
        return found | {"size": model.dense.size(), "text": tf.io.read_file(model.note)}

    tf.saved_model.save(model, str(tmp_path / "m"), serve)
    answers = serve(WORDS)
    (tmp_path / "words.txt").unlink()
    for engine in both_engines(tmp_path / "m", tmp_path):
        assert engine.executor.state is None
        for name, got in engine.run({"words": WORDS}).items():
            assert_same(got, np.asarray(answers[name].numpy(), got.dtype))


@pytest.mark.parametrize("version", ["", "V2"])
def test_a_graphdef_fills_its_table_from_the_file_beside_it(tmp_path, version):
    def function(words):
        table = getattr(tf.raw_ops, f"HashTable{version}")(key_dtype=tf.string, value_dtype=tf.int64)
        fill = getattr(tf.raw_ops, f"InitializeTableFromTextFile{version}")
        fill(table_handle=table, filename=r"C:\training\words.txt", key_index=-2, value_index=-1)
        find = getattr(tf.raw_ops, f"LookupTableFind{version}")
        return find(table_handle=table, keys=words, default_value=np.int64(-1))

    traced = trace(function, [WORDS])
    with pytest.raises(ModelError, match=r"may read only the model's own files; put 'words\.txt' in"):
        traced.load(tmp_path)
    (tmp_path / "words.txt").write_text("a\nb\n")
    assert traced.run(tmp_path, [WORDS], device="cpu")[0].tolist() == [1, -1, -1, 0]


def test_a_table_that_nothing_fills_is_refused(tmp_path):
    def function(words):
        table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64, name="vocabulary")
        return tf.raw_ops.LookupTableFindV2(table_handle=table, keys=words, default_value=np.int64(-1))

    with pytest.raises(ModelError, match="'vocabulary', which nothing has given a value"):
        trace(function, [WORDS]).load(tmp_path)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b"a\r\nb\r\n\xc3\xa9", {}),
        (b"\xef\xbb\xbfa\nb \n?\n", {}),
        (b"a\nb\n?\n", {"vocab_size": 2, "value_index_offset": 5}),
        (b"1.5,a\n-2e3,b,more\n", {"key": (tf.string, 1), "value": (tf.float32, 0), "delimiter": ","}),
        (b"a\t 3\nb\t-4\na\t3\n", {"key": (tf.string, 0), "value": (tf.int32, 1), "value_index_offset": 1}),
    ],
)
def test_a_vocabulary_is_read_as_tensorflow_reads_it(tmp_path, content, options):
    (tmp_path / "words.txt").write_bytes(content)
    traced = trace(looking_up(tmp_path / "words.txt", **options), [WORDS])
    assert_same(traced.run(tmp_path, [WORDS], device="cpu")[0], tensorflow_answers(traced, [WORDS])[0])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"a\n\nb\n", {}, "line 2 of its file cannot be read: it is empty"),
        (b"a\nb\na\n", {}, "two values for the key 'a'"),
        (b"a\n", {"vocab_size": 2}, "has 1 lines, and the model expects 2"),
        (b"a\t1\nb\n", {"key": (tf.string, 0), "value": (tf.int64, 1)}, "line 2 .* no column 1"),
        (b"a\tone\n", {"key": (tf.string, 0), "value": (tf.int64, 1)}, "line 1 .* 'one' is not a valid int64"),
    ],
)
def test_a_vocabulary_that_tensorflow_refuses_is_refused_at_loading(tmp_path, content, options, message):
    (tmp_path / "words.txt").write_bytes(content)
    traced = trace(looking_up(tmp_path / "words.txt", **options), [WORDS])
    with pytest.raises(tf.errors.OpError):
        tensorflow_answers(traced, [WORDS])
    with pytest.raises(ModelError, match=message):
        traced.load(tmp_path)


@pytest.mark.parametrize(
    "name", ["{outside}", "../private.txt", "assets/../../private.txt", "link.txt", "assets", "\0"]
)
def test_no_file_outside_the_models_folder_is_read(tmp_path, name):
    (outside := tmp_path / "private.txt").write_text("a\n")
    (tmp_path / "m/assets").mkdir(parents=True)
    (tmp_path / "m/link.txt").symlink_to(outside)
    name = name.format(outside=outside)
    for function in (looking_up(name), lambda words: words + tf.io.read_file(name)):
        with pytest.raises(ModelError, match=r"own files|out of the model's folder"):
            trace(function, [WORDS]).load(tmp_path / "m")


def test_a_caller_cannot_name_a_file(tmp_path):
    with pytest.raises(UnsupportedError, match="ReadFile: a model may not read a file that is chosen at run time"):
        trace(tf.io.read_file, [WORDS[0, ...]]).load(tmp_path)


@pytest.mark.parametrize("version", ["tf1", "tf2"])
@pytest.mark.parametrize("signature", ["predict", "serving_default"])
def test_a_wide_and_deep_estimator_gives_tensorflows_answers(tmp_path, version, signature):
    model = shutil.copytree(Path(__file__).parent / "wide_deep" / version, tmp_path / "m")
    with np.load(model / "answers.npz") as file:
        answers = dict(file)
    examples = np.array([bytes.fromhex(each) for each in answers["examples"]], STRING)
    for engine in both_engines(model, tmp_path, signature=signature):
        for rows in (slice(None), slice(3, 4)):
            for key, got in zip(engine.outputs, run(engine, examples[rows]), strict=True):
                want = answers[f"{signature}/{key}"][rows]
                assert_same(got, want.astype(STRING) if want.dtype.kind == "S" else want)
