"""Picture files that the host decodes and the GPU crops and resizes, against TensorFlow."""

import numpy as np
import pytest

import graphkiln
from graphkiln.engine.bench import measure
from graphkiln.engine.inspection import inspect
from graphkiln.errors import InputError
from graphkiln.runtime.cuda.device.compiler import Binary, compile_all
from graphkiln.runtime.cuda.sampler import Sampler
from graphkiln.runtime.cuda.workshop import Workshop
from graphkiln.runtime.pictures import reading
from tests.support.answers import assert_same
from tests.support.control import FORMS, in_form
from tests.support.graphs import tensorflow_answers, trace
from tests.support.pictures import photo, saved

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1.image

SIZES = [(37, 53), (60, 21), (12, 12), (13, 90), (25, 26)]
FILES = np.array([saved(photo(*size, seed), "JPEG") for seed, size in enumerate(SIZES)], object)
MEANS = [123.68, 116.78, 103.94]


def decoded(data, channels=3):
    return tf.io.decode_jpeg(data, channels)


def short_side(picture, size=12):
    sides = tf.cast(tf.shape(picture)[:2], tf.float32)
    return tf.cast(sides * (size / tf.reduce_min(sides)), tf.int32)


def middle(picture, height=9, width=8):
    top, left = (tf.shape(picture)[0] - height) // 2, (tf.shape(picture)[1] - width) // 2
    return tf.slice(picture, [top, left, 0], [height, width, 3])


def resnet(data):
    return middle(v1.resize(picture := decoded(data), short_side(picture))) - MEANS


def inception(data):
    picture = tf.image.central_crop(tf.image.convert_image_dtype(decoded(data), tf.float32), 0.875)
    return (v1.resize_bilinear(picture[None], [9, 8])[0] - 0.5) * 2


def vgg(data):
    picture = decoded(data)
    height, width = tf.shape(picture)[0], tf.shape(picture)[1]
    size = tf.cond(height > width, lambda: [height * 12 // width, 12], lambda: [12, width * 12 // height])
    picture = tf.image.crop_to_bounding_box(v1.resize(picture, size), 1, 2, 9, 8)
    return tf.concat([plane - mean for plane, mean in zip(tf.split(picture, 3, 2), MEANS, strict=True)], 2)


def rounded_before_its_crop(data):
    picture = tf.cast(tf.image.resize(picture := decoded(data), short_side(picture)), tf.uint8)
    return tf.cast(middle(picture), tf.float32)


PREPARATIONS = {
    "resnet": resnet,
    "inception": inception,
    "vgg": vgg,
    "caffe": lambda data: tf.image.resize(decoded(data), [9, 8])[..., ::-1] - MEANS,
    "corners": lambda data: v1.resize(decoded(data)[2:-1, ::-2], [20, 7], align_corners=True),
    "grey": lambda data: tf.image.resize(tf.sqrt(tf.cast(decoded(data, 1), tf.float32)), [9, 8]),
    "levels": lambda data: tf.image.resize(tf.cast(decoded(data), tf.float32) / MEANS, [9, 8]),
    "standardised": lambda data: tf.image.per_image_standardization(tf.image.resize(decoded(data), [9, 8])),
    "planes": lambda data: tf.pad(tf.transpose(resnet(data), [2, 0, 1]), [[0, 1], [2, 0], [0, 0]]),
    "any format": lambda data: tf.image.resize(tf.io.decode_image(data, 3, expand_animations=False), [9, 8]),
    "letterbox": lambda data: tf.image.resize_with_pad(decoded(data), 9, 8) / 255,
    "crop or pad": lambda data: tf.image.resize_with_crop_or_pad(
        tf.image.resize(picture := decoded(data), short_side(picture)), 14, 13
    ),
    "framed": lambda data: tf.image.resize(
        tf.cast(tf.pad(decoded(data), [[9, 2], [0, 7], [0, 0]], constant_values=114), tf.float32) - MEANS, [9, 8]
    ),
    "rounded": rounded_before_its_crop,
}


def with_a_layer(pictures):
    """It is worth a GPU, and changes nothing."""
    return tf.nn.conv2d(pictures, tf.eye(pictures.shape[-1])[None, None], 1, "VALID")


def mapped(prepare):
    return lambda files: with_a_layer(tf.map_fn(prepare, files, fn_output_signature=tf.float32))


@pytest.fixture
def loaded(tmp_path):
    """An engine that has given TensorFlow's answers for `files`."""

    def load(function, device, files=FILES):
        traced = trace(function, [files], [[None] * files.ndim])
        engine = traced.load(tmp_path, device=device, precision="fp32")
        for got, want in zip(run(engine, files), tensorflow_answers(traced, [files]), strict=True):
            assert_same(got, want)
        return engine

    return load


def run(engine, files):
    return list(engine.run(dict.fromkeys(engine.inputs, files)).values())


def is_sampled(engine):
    return [bool(segment.sampling) for segment in engine.executor.plan.segments] == [True, False]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", PREPARATIONS)
def test_a_map_becomes_one_batch(loaded, device, name, form, monkeypatch):
    monkeypatch.setattr(reading.PictureReader, "_plainly", pytest.fail)
    assert is_sampled(loaded(in_form(form, mapped(PREPARATIONS[name])), device + "-library" * (form == "v1")))


@pytest.mark.parametrize("name", ["resnet", "inception", "vgg"])
def test_a_single_file(loaded, device, name):
    assert is_sampled(loaded(lambda data: with_a_layer(PREPARATIONS[name](data)[None]), device, FILES[0, ...]))


@pytest.mark.parametrize("name", ["resnet", "framed"])
def test_every_kind_of_file_and_those_too_large_to_send_whole(loaded, device, name, monkeypatch):
    monkeypatch.setattr(reading, "_LARGEST_WHOLE", 6000)
    monkeypatch.setattr(reading.PictureReader, "_plainly", pytest.fail)
    small, large, stray = photo(12, 13), photo(70, 90), FILES[0][:20] + b"\0\0" + FILES[0][20:]
    kinds = [("JPEG", None), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", None), ("PNG", "P"), ("GIF", None)]
    files = [saved(pixels, *kind) for pixels in (small, large) for kind in kinds]
    assert is_sampled(loaded(mapped(PREPARATIONS[name]), device, np.array([*files, stray], object)))


def test_a_new_size_of_picture_needs_no_new_program(loaded, device, monkeypatch):
    engine = loaded(mapped(resnet), device)
    assert run(engine, FILES[:0])[0].shape == (0, 9, 8, 3)
    [first] = run(engine, FILES)
    monkeypatch.setattr(Workshop, "program", None)
    larger = np.array([saved(photo(300, 200), "JPEG"), *FILES], object)
    np.testing.assert_array_equal(run(engine, larger)[0][1:], first)


@pytest.mark.parametrize(
    ("prepare", "bad", "message"),
    [
        (resnet, b"words", "DecodeJpeg' fails: its input must be the bytes of a JPEG"),
        (resnet, FILES[0][:-200], "the JPEG is truncated"),
        (lambda data: tf.image.resize(middle(decoded(data)), [4, 4]), saved(photo(5, 30), "JPEG"), "reaches outside"),
        (
            lambda data: tf.image.resize(tf.image.crop_to_bounding_box(decoded(data), 1, 1, 10, 10), [4, 4]),
            saved(photo(30, 5), "JPEG"),
            "width must be >= target",
        ),
    ],
    ids=["no picture", "truncated", "crop", "assertion"],
)
def test_a_bad_file_is_refused_as_on_the_cpu(loaded, device, prepare, bad, message):
    messages, files = [], np.array([FILES[0], bad, b"", FILES[1]], object)
    for engine in (loaded(mapped(prepare), "cpu"), loaded(mapped(prepare), f"{device}-library")):
        with pytest.raises(InputError, match=message) as error:
            run(engine, files)
        messages.append(str(error.value))
    assert is_sampled(engine) and messages[0] == messages[1]


def test_requests_may_be_joined_unless_their_pictures_mix(loaded, device):
    assert loaded(mapped(resnet), f"{device}-library").runs_rows_apart
    mixing = loaded(lambda files: (y := mapped(resnet)(files)) - tf.reduce_max(y, 0), f"{device}-library")
    assert is_sampled(mixing) and not mixing.runs_rows_apart


def test_a_reshape_that_moves_pixels(loaded, device):
    def prepare(data):
        return tf.image.resize(tf.reshape(decoded(data), [20, 30, 3]), [9, 8])

    loaded(
        mapped(prepare), f"{device}-library", np.array([saved(photo(n, 600 // n), "JPEG") for n in (20, 30)], object)
    )


@pytest.mark.parametrize(
    "function",
    [
        mapped(lambda data: tf.image.resize(tf.image.per_image_standardization(decoded(data)), [9, 8])),
        mapped(lambda data: resnet(data) * tf.cast(tf.shape(decoded(data))[0], tf.float32)),
        mapped(lambda data: tf.image.resize(decoded(data), [9, 8], "bicubic")),
        lambda files: with_a_layer(
            tf.map_fn(lambda at: resnet(files[at]), tf.range(tf.size(files))[::-1], fn_output_signature=tf.float32)
        ),
    ],
    ids=["all its pixels", "its size", "bicubic", "backwards"],
)
def test_other_work_on_a_picture_stays_in_the_loop(loaded, device, function):
    assert not any(segment.sampling for segment in loaded(function, f"{device}-library").executor.plan.segments)


def test_a_saved_engine_is_prepared_without_a_file_and_its_kernel_compiles(loaded, device, tmp_path, monkeypatch):
    loaded(mapped(resnet), "cpu").save(tmp_path / "model.engine")
    engine = graphkiln.load(tmp_path / "model.engine", device=device)
    engine.prepare()
    monkeypatch.setattr(Workshop, "program", None)
    monkeypatch.setattr(Sampler, "record", None)
    assert is_sampled(engine) and run(engine, FILES[:1])[0].shape == (1, 9, 8, 3)
    sampler = engine.accelerator.workshop.memory.sampler(engine.executor.plan.segments[0].sampling)
    assert [type(each) for each in compile_all(sampler.kernels)] == [Binary]


def test_bench_and_inspect_show_the_decoding_and_the_resize(loaded, device, tmp_path):
    engine = loaded(mapped(resnet), f"{device}-library")
    host, gpu = measure(engine, dict.fromkeys(engine.inputs, FILES), 0).steps
    assert host.where == "host" and "ReadPictures" in host.what
    assert "Resize" in gpu.kernels[0].node and gpu.kernels[0].ms > 0
    [reason] = inspect(tmp_path / "model.pb", outputs="y0", device=f"{device}-library").segments[0].reasons
    assert "the GPU crops and resizes" in reason.why and reason.nodes[0].endswith("DecodeJpeg")
