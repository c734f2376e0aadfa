"""Every form of samples gives the same arrays."""

import base64
import io
import itertools
import json
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from graphkiln import InputError
from graphkiln.formats.schemas import Schema
from graphkiln.formats.tensors import encode_tensor
from graphkiln.ir import Builder, Model
from graphkiln.ir.values import HOST
from graphkiln.samples import open_samples
from graphkiln.samples.sources import MOST_ITEMS
from graphkiln.signature import STRING, Signature, TensorSpec
from tests.support.examples import example

FLOAT = np.dtype(np.float32)
X = np.arange(24, dtype=FLOAT).reshape(6, 2, 2) / 4
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 4, 6, 3), np.uint8)


def model_of(parses_examples=False, **specs):
    op = Builder()
    if parses_examples:
        op.emit("ParseExample", [], types=[(FLOAT, ())], domain=HOST)
    return Model(
        op.graph, Signature({name: TensorSpec(np.dtype(dtype), shape) for name, (dtype, shape) in specs.items()}, {})
    )


def read(given, model=None, **options):
    model = model or model_of(x=(FLOAT, (None, 2, 2)))
    calls = list(open_samples(given, model, **options).calls())
    return np.concatenate([np.atleast_1d(*call.values()) for call in calls])


def records(path, contents, compression=None):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for content in contents:
            writer.write(content)


def logged(**inputs):
    log = Schema("serving", package="tensorflow.serving").PredictionLog()
    for name, array in inputs.items():
        log.predict_log.request.inputs[name].MergeFromString(encode_tensor(array).SerializeToString())
    return log.SerializeToString()


def png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def triton(x):
    return {"inputs": [{"name": "x", "shape": x.shape, "datatype": "FP32", "data": x.ravel().tolist()}]}


WRITERS = {
    "keyed.npz": lambda path: np.savez(path, x=X),
    "nameless.npz": lambda path: np.savez_compressed(path, X),
    "plain.npy": lambda path: np.save(path, X),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "triton.json": lambda path: path.write_text(json.dumps(triton(X))),
    "windows.json": lambda path: path.write_text(json.dumps(triton(X), indent=1), "utf-8-sig", newline="\r\n"),
    "list.json": lambda path: path.write_text(json.dumps([triton(X[:2]), triton(X[2:])])),
    "rows.json": lambda path: path.write_text(json.dumps({"instances": X.tolist()})),
    "named_rows.json": lambda path: path.write_text(json.dumps({"instances": [{"x": row} for row in X.tolist()]})),
    "columns.json": lambda path: path.write_text(json.dumps({"signature_name": "", "inputs": {"x": X.tolist()}})),
    "log.jsonl": lambda path: path.write_text("".join(json.dumps({"inputs": [row]}) + "\n\n" for row in X.tolist())),
    "examples.tfrecord": lambda path: records(path, (example(x=row.ravel().tolist(), label=[1]) for row in X)),
    "examples.tfrecord.gz": lambda path: records(path, (example(x=row.ravel().tolist()) for row in X), "GZIP"),
    "tf_serving_warmup_requests": lambda path: records(path, [logged(x=X[:1]), logged(other=X), logged(x=X[1:])]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_alone_or_in_a_folder(name, tmp_path):
    WRITERS[name](tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name), X)
    np.testing.assert_array_equal(read(str(tmp_path)), X)


@pytest.mark.parametrize("name", ["keyed.npz", "plain.npy", "triton.json", "examples.tfrecord", "examples.tfrecord.gz"])
def test_a_truncated_file_is_refused(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        read(path)


@pytest.mark.parametrize(
    "given",
    [
        lambda: X,
        lambda: {"x": X},
        lambda: iter(X),
        lambda: [{"x": X[:2]}, {"x": X[2:].tolist()}],
        lambda: ((each,) for each in np.split(X, 3)),
        lambda: ([each] for each in np.split(X, 3)),
        lambda: tf.data.Dataset.from_tensor_slices(X).batch(4),
    ],
)
def test_python_objects(given):
    samples = open_samples(given(), model_of(x=(FLOAT, (None, 2, 2))))
    for _ in range(2):
        np.testing.assert_array_equal(np.concatenate([call["x"] for call in samples.calls()]), X)


def test_an_endless_iterable_is_cut_short():
    assert len(read(itertools.repeat(X[0]))) == MOST_ITEMS


@pytest.fixture
def folder(tmp_path):
    for name, pixels in zip(["a/1.png", "a/2.PNG", "b/0.png"], PIXELS, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(png(pixels))
    for name in ("labels.txt", "annotations.json", "a/._1.png", ".DS_Store"):
        (tmp_path / name).write_text("not a picture")
    return tmp_path


@pytest.mark.parametrize(("scaling", "mode"), [("-1..1", "tf"), ("torch", "torch"), ("caffe", "caffe")])
def test_pictures_are_scaled_as_keras_does(folder, scaling, mode):
    want = tf.keras.applications.imagenet_utils.preprocess_input(PIXELS.astype(FLOAT), mode=mode)
    np.testing.assert_allclose(read(folder, model_of(x=(FLOAT, (None, 4, 6, 3))), scaling=scaling), want, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "want"),
    [
        ((None, None, None, 3), PIXELS),
        ((3, 4, 6, 3), PIXELS),
        ((None, 3, 4, 6), PIXELS.transpose(0, 3, 1, 2)),
        ((None, None, 3), np.concatenate(PIXELS)),
        ((None, 4, 6), [np.asarray(Image.fromarray(each).convert("L")) for each in PIXELS]),
    ],
)
def test_pictures_take_the_models_layout(folder, shape, want):
    np.testing.assert_array_equal(read(folder, model_of(x=(np.uint8, shape))), want)


def test_a_crop_leaves_out_the_edges_that_a_stretch_keeps(tmp_path):
    (tmp_path / "wide.png").write_bytes(
        png(np.pad(np.zeros((32, 48), np.uint8), [(0, 0), (24, 24)], constant_values=255))
    )
    stretched, cropped = (
        read(tmp_path, model_of(x=(np.uint8, (None, 8, 8, 1))), resize=each) for each in ("stretch", "crop")
    )
    assert (stretched.max(), cropped.max()) == (255, 0)


def test_sixteen_bit_pictures_are_scaled_and_not_clipped(tmp_path):
    (tmp_path / "deep.png").write_bytes(png(np.full((2, 2), 100 * 257, np.uint16)))
    assert set(read(tmp_path, model_of(x=(np.uint8, (None, 2, 2, 3)))).flat) == {100}


@pytest.mark.parametrize("shape", [(None,), (), (None, 1)])
def test_a_string_input_gets_the_files_themselves(folder, shape):
    assert read(folder, model_of(x=(STRING, shape))).ravel().tolist() == list(map(png, PIXELS))


def test_the_scaling_of_floats_is_never_guessed(folder):
    with pytest.raises(InputError, match="--scaling"):
        read(folder, model_of(x=(FLOAT, (None, 4, 6, 3))))


def test_a_damaged_picture_is_named(folder):
    (folder / "c.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(InputError, match=r"c\.jpg is damaged"):
        read(folder, model_of(x=(np.uint8, (None, 4, 6, 3))))


def test_examples_go_whole_to_a_model_that_parses_them_and_else_give_their_pictures(tmp_path):
    examples = [example(**{"image/encoded": [png(each)]}) for each in PIXELS]
    records(path := tmp_path / "val-00000-of-00001", examples)
    assert read(path, model_of(True, x=(STRING, (None,)))).tolist() == examples
    assert read(path, model_of(x=(STRING, (None,)))).tolist() == list(map(png, PIXELS))
    np.testing.assert_array_equal(read(tmp_path, model_of(x=(FLOAT, (None, 4, 6, 3))), scaling="0..255"), PIXELS)
    with pytest.raises(InputError, match="no feature 'a'"):
        read(path, model_of(a=(FLOAT, (None,)), b=(FLOAT, (None,))))


def test_binary_strings_in_json(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps({"instances": [{"b64": base64.b64encode(b"\xff\0").decode()}, "é"]}))
    assert read(tmp_path / "r.json", model_of(x=(STRING, (None,)))).tolist() == [b"\xff\0", "é".encode()]


@pytest.mark.parametrize("given", [X, X.reshape(3, 2, 2, 2)])
def test_a_fixed_batch_is_cut_from_a_larger_array(given):
    samples = open_samples(given, model_of(x=(FLOAT, (2, 2, 2))))
    assert [list(batch.numbers) for batch in samples.batches([8])] == [[0, 1], [2, 3], [4, 5]]


def test_rows_are_joined_only_with_their_like():
    calls = [
        {"x": np.zeros((2, width), FLOAT), "rate": rate} for width, rate in [(3, 0.5), (3, 0.5), (4, 0.5), (4, 1.0)]
    ]
    samples = open_samples(calls, model_of(x=(FLOAT, (None, None)), rate=(FLOAT, ())))
    samples.in_rows = True
    assert [batch.inputs["x"].shape for batch in samples.batches([1, 8])] == [(1, 3), (3, 3), (2, 4), (2, 4)]


def test_the_halves_share_no_sample_and_no_pattern():
    samples = open_samples(np.zeros(201, FLOAT), model_of(x=(FLOAT, (None,))))
    samples.in_rows = True
    first, second = (next(samples.batches([999], half)).numbers for half in ("calibration", "held out"))
    assert sorted([*first, *second]) == list(range(201))
    assert 35 < sum(number % 2 for number in first) < 65


def test_a_large_archive_is_not_held_in_memory(tmp_path):
    np.savez_compressed(tmp_path / "large.npz", x=np.zeros((64, 2**17), FLOAT))
    samples = open_samples(tmp_path / "large.npz", model_of(x=(FLOAT, (None, 2**17))))
    samples.in_rows = True
    tracemalloc.start()
    count, (_, peak), _ = sum(1 for _ in samples.batches([2])), tracemalloc.get_traced_memory(), tracemalloc.stop()
    assert (count, peak < 2**23) == (32, True)


def test_a_pickle_is_never_loaded(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="numbers or fixed-width bytes"):
        read(tmp_path / "objects.npz")


@pytest.mark.parametrize("given", [[], "empty folder"])
def test_no_samples_is_an_error(given, tmp_path):
    with pytest.raises(InputError, match="There are no samples"):
        read(given and tmp_path)
