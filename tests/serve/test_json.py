"""Large tensors take a faster parser. It must accept and refuse just what the plain one does."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.errors import InputError
from graphkiln.serve.front.json_data import to_array
from graphkiln.serve.front.json_text import Numbers, dumps, json_numbers, parse_object
from graphkiln.serve.tfserving.rest_bodies import encode_predict

PADDING = " " * 10_000  # so that any document counts as large


def outcome(data, dtype, lazy, note="[,]"):
    text = f'{{"note": "{note}", "data": {json.dumps(data)}}}{PADDING}'
    try:
        array = to_array("x", parse_object(memoryview(text.encode()), lazy)["data"], np.dtype(dtype))
    except InputError as error:
        return str(error).partition(" holds ")[0]
    return array.shape, array.tobytes()


def test_a_tensor_is_not_made_into_python_numbers():
    text = json.dumps({"instances": [{"x": np.ones((40, 40, 3)).tolist()}] * 2}).encode()
    numbers = parse_object(memoryview(text), lazy_numbers=True)["instances"][1]["x"]
    assert isinstance(numbers, Numbers) and numbers.shape == (40, 40, 3)


STRAYS = [None, True, "1", 1.5, -1, 300, 2**63, 2**64, 1e39, float("nan"), [], [1], [[1]], [1, 2, 3, 4], {}, {"a": [1]}]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=3), st.sampled_from(STRAYS)), max_size=2),
    st.sampled_from(["float32", "float16", "float64", "uint8", "int64", "uint64", "bool"]),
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
    text = memoryview(f'{{"data": {[*range(200)]}, {rest}}}{PADDING}'.encode())
    assert parse_object(text, lazy_numbers=True) == parse_object(text)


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
