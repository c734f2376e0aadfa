"""Bytes from a caller, damaged or absurd. Each gets an answer or an InputError that says why, and never a crash."""

import gzip
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from graphkiln.errors import InputError
from graphkiln.runtime.host import records
from graphkiln.runtime.host.pictures import limits
from graphkiln.signature import STRING
from tests.support.answers import assert_same
from tests.support.examples import batch, example, pb
from tests.support.graphs import trace
from tests.support.pictures import photo, png, saved

tf = pytest.importorskip("tensorflow")
io = tf.io

FEATURES = {
    "id": io.FixedLenFeature([], tf.int64),
    "pairs": io.FixedLenSequenceFeature([2], tf.float32, allow_missing=True),
    "words": io.VarLenFeature(tf.string),
}
EXAMPLE = example(id=[7], pairs=[1.0, 2.0], words=[b"a", b"bc"], other=[3])
JPEG = saved(photo(9, 11), "JPEG")
WAV = tf.audio.encode_wav(np.zeros((4, 2), np.float32), 8000).numpy()


def parsed(data):
    return tf.nest.flatten(io.parse_example([data], FEATURES), expand_composites=True)


def parsed_steps(data):
    steps = {"tags": io.VarLenFeature(tf.string), "points": io.FixedLenSequenceFeature([2], tf.float32)}
    return tf.nest.flatten(io.parse_single_sequence_example(data, {}, steps), expand_composites=True)


def decoded(data):
    return io.decode_image(data, 3, expand_animations=False)


@pytest.fixture
def reader(tmp_path):
    def make(function):
        engine = trace(function, [np.array(b"", STRING)]).load(tmp_path, device="cpu")
        return lambda data: list(engine.run({"x0": data}).values())

    return make


def damaged(data, count):
    random = np.random.default_rng(0)
    for _ in range(count):
        changed, at = bytearray(data), random.integers(len(data))
        noise = random.choice([b"\0", b"\xff" * 4, b"\x7f", random.bytes(1), random.bytes(3), b""])
        changed[at : at + random.choice([0, len(noise), 1, len(data)])] = noise
        yield bytes(changed)


@pytest.mark.parametrize(
    ("function", "data"),
    [
        (parsed, EXAMPLE),
        (parsed_steps, example({"points": [[1.0, 2.0]] * 2, "tags": [[b"a"], [b"b", b"c"]]}, id=[1])),
        *((decoded, saved(photo(9, 11), kind)) for kind in ("BMP", "GIF", "JPEG", "PNG", "WEBP")),
        (lambda data: list(tf.audio.decode_wav(data)), WAV),
        (lambda data: io.parse_tensor(data, tf.string), io.serialize_tensor([b"a", b"bc"]).numpy()),
        (lambda data: io.decode_csv(data, [0, 0.0, ""]), b'12,3.5,"a ""b"", c"'),
    ],
    ids=["example", "sequence", "bmp", "gif", "jpeg", "png", "webp", "wav", "tensor", "csv"],
)
def test_damaged_bytes_are_read_or_refused(reader, function, data, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXELS", 10**4)
    read, refused = reader(function), 0
    read(data)
    for each in damaged(data, 400):
        try:
            read(each)
        except InputError:
            refused += 1
    assert refused > 40


def test_a_damaged_example_that_both_take_has_tensorflows_values(reader):
    read, compared = reader(parsed), 0
    for each in damaged(EXAMPLE, 400):
        with suppress(InputError, tf.errors.InvalidArgumentError):
            for got, want in zip(read(each), parsed(each), strict=True):
                assert_same(got, want.numpy())
            compared += 1
    assert compared > 40


def with_feature(key, serialised):
    return pb.UnreadExample(features={"feature": {key: serialised}}).SerializeToString()


@pytest.mark.parametrize(
    "extra",
    [
        with_feature("id", b"\x1a\x02\x08\x05"),  # not packed
        with_feature("pairs", b"\x12\x0a" + b"\x0d\0\0\x80\x3f" * 2),
        with_feature("other", b"\x1a\x7f"),  # damaged, but not taken
    ],
)
def test_an_oddly_written_example_has_tensorflows_values(reader, extra):
    for got, want in zip(reader(parsed)(EXAMPLE + extra), parsed(EXAMPLE + extra), strict=True):
        assert_same(got, want.numpy())


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (b"\x0a\x07\x0a\x05", "is damaged"),  # it claims just the five bytes of the next one
        (b"\x1a\x00\x0a\x00", "is a int64_list"),
    ],
)
def test_a_fault_in_a_batch_is_laid_to_its_own_example(tmp_path, feature, message):
    examples = batch(example(), with_feature("words", feature), example(words=[b"a"]))
    traced = trace(lambda x: io.parse_example(x, {"words": FEATURES["words"]})["words"].values, [examples])
    with pytest.raises(InputError, match=f"'words' of example 1 {message}"):
        traced.run(tmp_path, [examples], device="cpu")


@pytest.mark.parametrize(
    ("function", "data", "message"),
    [
        (parsed, example(), "'id' of example 0 is missing, and has no default"),
        (parsed, example(id=[1.0]), "'id' of example 0 is a float_list, and the model takes a int64_list"),
        (parsed, example(id=[1, 2]), "has 2 values, and the model takes 1"),
        (parsed, example(id=[1], pairs=[1.0]), "a multiple of 2"),
        (parsed, b'{"id": 1}', "example 0 is not a serialised tf.Example"),
        (parsed, b"\x7b" * 10**6 + b"\x7c" * 10**6, "is not a serialised tf.Example"),  # groups within groups
        (parsed, b"\x0a\xff\xff\xff\xff\x07", "is not a serialised tf.Example"),  # 2 GB are said to follow
        (decoded, b"", "but is empty"),
        (decoded, b"/9j/4AAQ", "starts with '/9j/4AAQ'"),
        (decoded, JPEG[:-20], "the JPEG is truncated"),
        (
            decoded,
            JPEG.replace(b"\x08\0\x09\0\x0b", b"\x08\xf0\0\xf0\0"),
            "61440x61440 pixels, which is over the limit",
        ),
        (decoded, png(np.zeros((1, 1, 1)), 8, 0, size=(10**5, 10**5)), "over the limit"),
        (lambda data: io.decode_and_crop_jpeg(data, [5, 5, 9, 2]), JPEG, "does not lie within the image"),
        (lambda data: tf.audio.decode_wav(data)[0], WAV[:-1], "the WAV file is truncated"),
        (io.decode_base64, b"a+b/", "not web-safe base64"),
        (tf.strings.to_number, b"1_000", "'1_000' is not a valid float32"),
        (lambda data: tf.strings.to_number(data, tf.int32), b"2147483648", "is not a valid int32"),
        (lambda data: tf.strings.to_number(data, tf.int64), b"1e3", "is not a valid int64"),
        (lambda data: tf.strings.to_number(data, tf.uint64), b"-1", "is not a valid uint64"),
        (lambda data: tf.ragged.range(tf.strings.to_number([data], tf.int64)).values, b"9" * 12, "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(reader, function, data, message):
    with pytest.raises(InputError, match=message):
        reader(function)(data)


def test_unpacking_stops_at_the_limit(reader, monkeypatch):
    monkeypatch.setattr(records, "MAX_ELEMENTS", 1000)
    read = reader(lambda data: io.decode_compressed(data, "GZIP"))
    assert read(gzip.compress(bytes(1000)))[0].item() == bytes(1000)
    with pytest.raises(InputError, match="more than the limit of 1,000 bytes"):
        read(gzip.compress(bytes(600)) * 2)


def test_a_host_ops_library_is_imported_only_when_the_op_runs():
    libraries = {"PIL", "cramjam", "farmhash", "re2", "simplejpeg", "siphash24", "tensorflow"}
    script = "import sys, graphkiln.engine; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert libraries.isdisjoint(imported.split())
