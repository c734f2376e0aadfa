"""Checkpoints of both versions, as TensorFlow writes them."""

import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import graphkiln
from graphkiln import ModelError
from graphkiln.formats import bundle
from graphkiln.formats.locate import open_checkpoint
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.table import masked_crc, read_table
from graphkiln.runtime.cpu import weights
from tests.formats.tables import table_of
from tests.support.answers import assert_same
from tests.support.sessions import save_checkpoint, session, weight

tf = pytest.importorskip("tensorflow.compat.v1")

VERSIONS = pytest.mark.parametrize("version", [1, 2])
X = np.arange(12, dtype=np.float32).reshape(3, 4)


def write_model(folder, version=2, columns=2):
    """Returns its answer for X."""
    with session() as opened:
        y = tf.matmul(tf.placeholder(tf.float32, [None, 4], "x"), weight("w", 4, columns), name="y")
        save_checkpoint(opened, folder, write_version=version)
        return opened.run(y, {"x:0": X})


def answer(path):
    return graphkiln.load(path, device="cpu").run({"x": X})["y"]


@VERSIONS
def test_every_type_reads_as_it_was_saved(tmp_path, version):
    types = "float16 float32 float64 complex64 int8 int16 int32 int64 uint8 bool".split()
    arrays = {name: np.array([[1, 0, -3], [4, 5, 6]]).astype(name) for name in types}
    arrays |= {"scalar": np.array(2.5, np.float32), "text": np.array([b"", b"a\0", b"\xff" * 300], object)}
    # Enough long names for the table to need several blocks.
    arrays |= {f"{index:04}{'/layer' * 100}": np.array([index], np.int32) for index in range(600)}
    prefix, names = str(tmp_path / "all"), list(arrays)
    if version == 1:
        tf.raw_ops.Save(filename=prefix, tensor_names=names, data=list(arrays.values()))
    else:
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=list(arrays.values())
        )
    checkpoint = open_checkpoint(tmp_path / "all")
    for name, array in arrays.items():
        assert_same(checkpoint.read(name), array)
    assert "absent" not in checkpoint
    with pytest.raises(ModelError, match="no variable 'absent'"):
        checkpoint.read("absent")


@VERSIONS
@pytest.mark.parametrize("resource_variables", [False, True])
def test_sharded_and_partitioned(tmp_path, version, resource_variables):
    devices = iter(["/cpu:0", "/cpu:1"] * 1000)
    with session(resource_variables) as opened:
        x = tf.placeholder(tf.float32, [None, 4], "x")
        with tf.device(lambda op: next(devices) if op.type in ("VariableV2", "VarHandleOp") else op.device):
            # The offsets of its parts take one, two and three bytes in their keys.
            wide = tf.get_variable("wide", [4, 9000], partitioner=lambda **_: [1, 12])
            tall = tf.get_variable("tall", [9000, 2], partitioner=tf.fixed_size_partitioner(3))
            bias = weight("bias", 2)
        y = tf.add(x @ tf.convert_to_tensor(wide) @ tf.convert_to_tensor(tall), bias, "y")
        prefix = save_checkpoint(opened, tmp_path, write_version=version, sharded=True)
        want, whole = opened.run([y, tf.convert_to_tensor(wide)], {x: X})
    assert list(tmp_path.glob("*-00001-of-*"))
    assert_same(answer(prefix), want)
    assert_same(answer(tmp_path), want)
    checkpoint = open_checkpoint(prefix)
    assert_same(checkpoint.read("wide"), whole)
    assert_same(checkpoint.read("wide", "4 9000 1,2:700,8000"), whole[1:3, 700:8700])
    with pytest.raises(ModelError, match="does not lie within"):
        checkpoint.read("wide", "4 9000 -:8000,2000")

    next(tmp_path.glob("*-00001-of-*")).unlink()
    with pytest.raises(ModelError, match="Cannot read the model's variables"):
        answer(prefix)


def test_keys_need_not_be_names(tmp_path):
    with session() as opened:
        first, second = weight("a", 4), weight("b", 4)
        y = tf.add(tf.placeholder(tf.float32, [None, 4], "x") * first, second, "y")
        save_checkpoint(opened, tmp_path, var_list={"b": first, "a": second})
        assert_same(answer(tmp_path), opened.run(y, {"x:0": X}))


def test_a_graph_with_no_saver_goes_by_name(tmp_path):
    with session() as opened:
        y = tf.matmul(tf.placeholder(tf.float32, [None, 4], "x"), weight("w", 4, 2), name="y")
        unsaved = tf.train.export_meta_graph().SerializeToString()
        save_checkpoint(opened, tmp_path)
        (tmp_path / "model.ckpt.meta").write_bytes(unsaved)
        assert_same(answer(tmp_path), opened.run(y, {"x:0": X}))


def test_a_weight_that_was_not_saved_is_not_made_up(tmp_path):
    with session() as opened:
        saved = weight("saved", 4)
        tf.add(tf.placeholder(tf.float32, [None, 4], "x") * saved, tf.get_variable("forgotten", [4]), "y")
        save_checkpoint(opened, tmp_path, var_list=[saved])
    with pytest.raises(ModelError, match="forgotten"):
        answer(tmp_path)


@pytest.mark.parametrize(
    ("version", "name"), [(1, "model.ckpt"), (2, "model.ckpt.index"), (2, "model.ckpt.data-00000-of-00001")]
)
def test_no_flipped_byte_changes_an_answer(tmp_path, version, name):
    write_model(tmp_path, version)
    want, sound = open_checkpoint(tmp_path / "model.ckpt").read("w"), (tmp_path / name).read_bytes()
    causes = set()
    for index, byte in enumerate(sound):
        (tmp_path / name).write_bytes(sound[:index] + bytes([byte ^ 0x10]) + sound[index + 1 :])
        try:
            assert_same(open_checkpoint(tmp_path / "model.ckpt").read("w"), want)  # the table has some padding
        except ModelError as error:
            assert name in str(error)
            causes.add(str(error))
    assert any("fails its checksum" in cause for cause in causes)


def test_another_models_weights_are_refused(tmp_path):
    write_model(tmp_path)
    write_model(tmp_path / "other", columns=3)
    shutil.copy(tmp_path / "other/model.ckpt.meta", tmp_path)
    with pytest.raises(ModelError, match=r"'w' is float32 \[4, 3\], but its saved value is float32 \[4, 2\]"):
        answer(tmp_path)


@pytest.mark.parametrize("kept", ["in memory", "mapped", "with nowhere to map"])
def test_an_engine_outlives_its_files(tmp_path, monkeypatch, kept):
    want = write_model(tmp_path, columns=1000)
    if kept != "in memory":
        monkeypatch.setattr(bundle, "SMALLEST_MAPPED", 1)
        monkeypatch.setitem(weights.SMALLEST_LENT, "MatMul", 1)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if kept == "mapped" else tmp_path / "absent"))
    engine = graphkiln.load(tmp_path, device="cpu")
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    engine.save(tmp_path / "model.engine")
    assert_same(engine.run({"x": X})["y"], want)
    assert_same(answer(tmp_path / "model.engine"), want)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_a_table_over_two_gigabytes_is_held_once(tmp_path):
    """Its file is written here, with holes for all but the last row, since TensorFlow would need 5 GB to do it."""
    shape = (600_000, 1024)
    with session():
        tf.gather(tf.get_variable("table", shape), tf.placeholder(tf.int64, [None], "ids"), name="rows")
        tf.train.export_meta_graph(str(tmp_path / "model.meta"), saver_def=tf.train.Saver().saver_def)
    table = np.memmap(tmp_path / "model.data-00000-of-00001", np.float32, "w+", shape=shape)
    table[-1] = 7
    checksum = masked_crc(np.memmap(table.filename, np.uint8, "r"))
    sizes = {"dim": [{"size": size} for size in shape]}
    entry = pb.BundleEntryProto(dtype="DT_FLOAT", shape=sizes, size=table.nbytes, crc32c=checksum)
    records = {b"": pb.BundleHeaderProto(num_shards=1), b"table": entry}
    (tmp_path / "model.index").write_bytes(table_of({key: each.SerializeToString() for key, each in records.items()}))
    script = (
        "import graphkiln, sys; rows = graphkiln.load(sys.argv[1], device='cpu').run({'ids': [0, 599999]})['rows'];"
        "print(*rows.mean(1), open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    *means, peak = map(float, subprocess.check_output([sys.executable, "-c", script, tmp_path]).split())
    assert means == [0, 7]
    assert peak * 1024 < 1.25 * table.nbytes


def test_a_compressed_table(tmp_path):
    """Google's own builds of TensorFlow write these."""
    want, index = write_model(tmp_path), tmp_path / "model.ckpt.index"
    index.write_bytes(table_of(read_table(index.read_bytes()), compressed=True))
    assert tf.train.load_variable(str(tmp_path), "w").shape == (4, 2)
    assert_same(answer(tmp_path), want)
