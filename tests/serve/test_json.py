"""Large tensors take a faster parser. It must accept and refuse just what the plain one does."""

import asyncio
import json
import os
import signal

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.errors import InputError
from graphkiln.runtime.cores import usable_cores
from graphkiln.serve.front.json_data import to_array
from graphkiln.serve.front.json_text import dumps, json_numbers, parse_object
from graphkiln.serve.front.lists import numbers, reader
from graphkiln.serve.front.lists.numbers import Numbers, long_lists
from graphkiln.serve.front.lists.piece import read_piece
from graphkiln.serve.front.lists.reader import Reader
from graphkiln.serve.tfserving.rest_bodies import encode_predict
from tests.serve.launch import wait_for


@pytest.fixture(autouse=True)
def short_lists_in_small_pieces(monkeypatch):
    monkeypatch.setattr(numbers, "_LONG_BYTES", 200)
    monkeypatch.setattr(numbers, "PIECE_BYTES", 70)
    monkeypatch.setattr(numbers, "_WINDOW_BYTES", 90)


def parse(text, lazy=True):
    alone = Reader()
    alone.second = None
    return parse_object(memoryview(text), asyncio.run(long_lists(memoryview(text), alone)) if lazy else ())


def outcome(data, dtype, lazy, note="[,]"):
    text = f'{{"note": "{note}", "data": {data if isinstance(data, str) else json.dumps(data)}}}'
    try:
        array = to_array("x", parse(text.encode(), lazy)["data"], np.dtype(dtype))
    except InputError as error:
        return str(error).partition(" holds ")[0]
    return array.shape, array.tobytes()


def test_a_tensor_is_not_made_into_python_numbers():
    text = json.dumps({"instances": [{"x": np.ones((40, 40, 3)).tolist()}] * 2}).encode()
    tensor = parse(text)["instances"][1]["x"]
    assert isinstance(tensor, Numbers) and tensor.values.shape == (40, 40, 3)


@pytest.mark.parametrize("piece_bytes", [70, 20_000])
@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 2}], ids=["spaced", "tight", "indented"])
@pytest.mark.parametrize("shape", [(3000,), (3000, 1), (1, 1, 3000), (2, 500, 3), (30, 1, 50, 2)], ids=str)
def test_every_value_is_exact_however_the_list_is_cut(monkeypatch, shape, layout, piece_bytes):
    monkeypatch.setattr(numbers, "PIECE_BYTES", piece_bytes)
    integers = np.random.default_rng(0).integers(-(2**63), 2**63, shape)
    for array in (integers, (integers & ~(1 << 52)).view(np.float64)):
        text = json.dumps({"data": array.tolist()}, **layout).encode()
        values = parse(text)["data"].values
        assert (values.shape, values.dtype, values.tobytes()) == (shape, array.dtype, array.tobytes())


@settings(max_examples=600, deadline=None, derandomize=True)
@given(
    st.sampled_from([(120,), (120, 1), (2, 20, 3)]),
    st.lists(st.tuples(st.integers(0, 700), st.integers(0, 3), st.text('[],"{}: 1.-e', max_size=3)), max_size=3),
)
def test_both_parsers_agree_on_damaged_text(shape, edits):
    text = json.dumps(np.arange(120).reshape(shape).tolist())
    for at, length, new in edits:
        text = text[: at % len(text)] + new + text[at % len(text) + length :]
    assert outcome(text, "float32", lazy=True) == outcome(text, "float32", lazy=False)


def test_a_comma_or_bracket_out_of_place_is_seen_wherever_a_cut_falls():
    text = json.dumps(np.arange(120).reshape(2, 20, 3).tolist(), separators=(",", ":"))
    for at in range(len(text) - 1):
        for damaged in (text[:at] + text[at + 1] + text[at] + text[at + 2 :], text[:at] + "," + text[at:]):
            assert outcome(damaged, "int32", lazy=True) == outcome(damaged, "int32", lazy=False)


@pytest.mark.parametrize(
    "template",
    [
        '{"a": ": LIST", "b": LIST}',
        r'{"a": "\": LIST\"", "b": LIST}',
        '{"a": Infinity, "b": LIST}',
        '{"a": "Infinity", "b": LIST, "c": [-Infinity, 1]}',
        '{"a": ": LIST", "b": Infinity}',
        '{"a": LIST, "a": 1}',
        '{"a": ["b", LIST, LIST, "c", LIST]}',
        '{"a": -LIST}',
        '{"a": LIST LIST}',
        '{"a": ["b": LIST]}',
        '{"a": {"b": 1}: LIST}',
        '{"a": LIST',
    ],
)
def test_a_list_counts_only_where_it_is_a_value(template):
    text = memoryview(template.replace("LIST", str([*range(200)])).encode())

    def read(lazy):
        try:
            return json.dumps(parse(text, lazy), default=Numbers.as_list)
        except InputError as error:
            return str(error)

    assert read(lazy=True) == read(lazy=False)


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_a_second_reader_changes_no_value_whether_it_works_stalls_or_dies(monkeypatch, caplog):
    tested, read_here, random = Reader(), [], np.random.default_rng(0)
    monkeypatch.setattr(reader, "read_piece", lambda text: read_here.append(text) or read_piece(text))

    async def check(count):
        arrays = [random.integers(0, 10, (2000, 2)) * random.choice([1, 0.5]) for _ in range(count)]
        arrays[::3] = [array.astype(np.int64) for array in arrays[::3]]
        pieces = await tested.read([[json.dumps(array.tolist()).encode()] for array in arrays])
        for piece, array in zip(pieces, arrays, strict=True):
            assert (piece.values.dtype, piece.values.tobytes()) == (array.dtype, array.tobytes())
            assert piece.punctuation == b"[%b[,]]" % (b"[,]," * 1999)

    async def has_help():
        read_here.clear()
        given_up = asyncio.create_task(check(8))
        await asyncio.sleep(0)
        given_up.cancel()
        await asyncio.gather(check(40), check(5))
        return len(read_here) < 45

    second = tested.second.process
    with asyncio.Runner() as runner:
        try:
            wait_for(lambda: runner.run(has_help()))
            second.send_signal(signal.SIGSTOP)
            os.waitpid(second.pid, os.WUNTRACED)
            assert not runner.run(has_help())
            second.send_signal(signal.SIGCONT)
            wait_for(lambda: runner.run(has_help()))
        finally:
            second.kill()
            second.wait()
        assert not runner.run(has_help()) and caplog.text.count("has ended") == 1


def test_lists_take_turns_until_too_many_wait(monkeypatch):
    monkeypatch.setattr(reader, "_MAX_WAITING_BYTES", 10)
    tested, order = Reader(), []
    tested.second = None

    async def read(number):
        order.append((await tested.read([[b"[%d]" % number]] * 3))[0].values.item())

    async def read_all():
        await asyncio.gather(*map(read, range(4)))

    asyncio.run(read_all())
    assert order == [2, 3, 0, 1]


STRAYS = [None, True, "1", 1.5, -1, 300, 2**63, 2**64, 1e39, float("nan"), [], [1], [[1]], [1, 2, 3, 4], {}, {"a": [1]}]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=3), st.sampled_from(STRAYS)), max_size=2),
    st.sampled_from(["float32", "float16", "float64", "uint8", "int64", "uint64", "bool", ml_dtypes.bfloat16]),
)
def test_both_parsers_agree(changes, dtype):
    data = (np.arange(3 * 50 * 3).reshape(3, 50, 3) % 100).tolist()
    for path, stray in sorted(changes, key=lambda change: -len(change[0])):
        parent = data
        for index in path[:-1]:
            parent = parent[index]
        parent[path[-1]] = stray
    assert outcome(data, dtype, lazy=True) == outcome(data, dtype, lazy=False)


@pytest.mark.parametrize("stray", STRAYS, ids=repr)
@pytest.mark.parametrize("note", ["", r"\u005b", r"\""])
def test_both_parsers_agree_on_a_flat_list(stray, note):
    data = [*range(200), stray, 5]
    assert outcome(data, "float32", lazy=True, note=note) == outcome(data, "float32", lazy=False)


@pytest.mark.parametrize(
    "rest",
    ['"scale": 1, "scale": 2', r'"a\u0000b": 1', f'"deep": [1, {"[" * 300}{"]" * 300}]'],
    ids=["twice", "nul", "deep"],
)
def test_both_parsers_agree_on_what_is_beside_a_tensor(rest):
    text = memoryview(f'{{"data": {[*range(200)]}, {rest}}}'.encode())
    document = parse(text)
    assert json.dumps(document, default=Numbers.as_list) == json.dumps(parse_object(text))


def test_ragged_lists_with_the_right_count_are_refused():
    assert "ragged" in outcome([[1, 2], [3], [4, 5, 6]] + [[7, 8]] * 200, "float32", lazy=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(1.0, "int32"), (1, "bool"), (True, "float32"), (256, "uint8"), (-1, "uint64"), (1e39, "float32")],
)
def test_a_value_is_never_changed_to_fit(value, dtype):
    assert outcome([value] * 200, dtype, lazy=True) == "The data of input 'x'"


def test_floats_survive_being_written_and_read():
    floats = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    floats = floats[np.isfinite(floats)]
    np.testing.assert_array_equal(np.float32(json.loads(dumps(json_numbers(floats)))), floats)
    assert dumps(json_numbers(np.float32([3, 0.1]))) == b"[3.0,0.1]"


def test_rows_of_several_outputs_keep_each_value():
    outputs = {
        "short": np.float32([0.1, 2]),
        "odd": np.float32([[0.1, np.nan], [0.1, 1]])[:, ::-1],
        "half": np.float16([[0.5], [1]]),
        "large": np.uint64([2**64 - 1, 0]),
        "flag": np.array([[True], [False]]),
        "text": np.array([b"a", b"\xff"], object),
    }
    assert dumps(encode_predict(outputs, by_row=True)) == (
        b'{"predictions":['
        b'{"short":0.1,"odd":[NaN,0.10000000149011612],"half":[0.5],"large":18446744073709551615,'
        b'"flag":[true],"text":"a"},'
        b'{"short":2.0,"odd":[1.0,0.1],"half":[1.0],"large":0,"flag":[false],"text":{"b64":"/w=="}}]}'
    )
