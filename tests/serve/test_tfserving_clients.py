"""TensorFlow Serving's REST API, and its stock gRPC stubs."""

import base64
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tests.serve.models import ECHOED_TYPES
from tests.support.answers import assert_same

HALF = "/v1/models/half"


@pytest.mark.parametrize(
    ("path", "body", "reply"),
    [
        ("", {"instances": [[2], [4.0]]}, {"predictions": [[4], [5]]}),
        ("", {"instances": [{"x": [2]}]}, {"predictions": [[4]]}),
        ("", {"inputs": {"x": [[2]], "spare": 1}}, {"outputs": [[4]]}),
        ("/versions/2", {"instances": [1.0, 2.0, 5.0]}, {"predictions": [2.5, 3.0, 4.5]}),
        ("/labels/stable", {"inputs": [[1111111.0]]}, {"outputs": [[555557.5]]}),
        ("", {"signature_name": "total", "inputs": [[1], [2]]}, {"outputs": 3}),
        (
            "",
            {"signature_name": "pair", "instances": [{"x": [2], "other": [1, 2]}, {"other": [0, 0], "x": [0]}]},
            {"predictions": [{"sum": [3, 4], "y": [4]}, {"sum": [0, 0], "y": [3]}]},
        ),
        (
            "",
            {"signature_name": "echo", "inputs": ["é", {"b64": "_w"}]},
            {"outputs": {"same": ["é", {"b64": "/w=="}], "same_bytes": [{"b64": "w6k="}, {"b64": "/w=="}]}},
        ),
        (
            "",
            {"signature_name": "echo", "instances": [{"b64": "YQ=="}]},
            {"predictions": [{"same": "a", "same_bytes": {"b64": "YQ=="}}]},
        ),
    ],
)
def test_predict(server, path, body, reply):
    assert server.post(f"{HALF}{path}:predict", body) == (200, reply)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/models/absent:predict", {"inputs": 1}, 404, "Servable not found for request: Latest(absent)"),
        (f"{HALF}/versions/9:predict", {"inputs": 1}, 404, "version 9"),
        (f"{HALF}/labels/canary:predict", {"inputs": 1}, 400, "label: 'canary'"),
        (f"{HALF}:guess", {"inputs": 1}, 400, "Malformed request"),
        (f"{HALF}:predict", {"inputs": 1, "signature_name": "other"}, 400, "key 'other' not found"),
        (f"{HALF}:predict", {"inputs": 1, "instances": [1]}, 400, "exactly one of"),
        (f"{HALF}:predict", {"instances": []}, 400, "at least one row"),
        (f"{HALF}:predict", {"instances": [[1], [2, 3]]}, 400, "ragged"),
        (f"{HALF}:predict", {"instances": [["1"]]}, 400, "holds '1'"),
        (f"{HALF}:predict", {"instances": [{"z": [1]}]}, 400, "has the keys 'z', but the model takes 'x'"),
        (f"{HALF}:predict", {"signature_name": "pair", "inputs": [[1]]}, 400, "must be an object"),
        (f"{HALF}:predict", {"signature_name": "total", "instances": [[1]]}, 400, "do not form rows"),
        (f"{HALF}:predict", {"signature_name": "echo", "inputs": [{"b64": "!"}]}, 400, "not valid base64"),
        (f"{HALF}:regress", {"examples": [{"x": 1.0}]}, 400, "must give 'outputs'"),
        (
            "/v1/models/add:predict",
            {"inputs": {"a": np.zeros((16, 25)).tolist(), "b": np.zeros((16, 19)).tolist()}},
            400,
            "'a' [16, 25], 'b' [16, 19]",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(server, path, body, status, words):
    got, reply = server.post(path, body)
    assert got == status and words in reply["error"], reply


def test_tritons_models_answer_too_and_with_no_limit_on_the_batch(server, pictures):
    reply = server.post("/v1/models/shapes_tf1:predict", {"instances": pictures["picture"].tolist() * 5})[1]
    assert_same(np.float32(reply["predictions"]), np.tile(pictures["probabilities"], (5, 1)))
    assert server.post("/v1/models/flow:predict", {"instances": [[1, 2]]})[1] == {"predictions": [[3, 5]]}


def test_a_table_is_filled_and_outputs_keep_their_names(server):
    row = {"name": "right", "index": 1, "z": [1, 6], "a": [2, 7], "m": [3, 8]}
    assert server.post("/v1/models/namer:predict", {"instances": [[0, 5]]}) == (200, {"predictions": [row]})


def test_only_clients_requests_change_a_models_state_and_each_does_so_once(server):
    def predict(signature):
        return server.post("/v1/models/counter:predict", {"inputs": [[0]], "signature_name": signature})

    with ThreadPoolExecutor(8) as threads:
        counts = [reply["outputs"][0][0] for _, reply in threads.map(predict, [""] * 40)]
    assert sorted(counts) == list(range(1, 41))
    status, reply = predict("peek")
    assert status == 501 and "state" in reply["error"]


def test_status_and_metadata(server):
    available = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert server.get(HALF)[1] == {"model_version_status": [{"version": "3"} | available, {"version": "2"} | available]}
    metadata = server.get(f"{HALF}/labels/stable/metadata")[1]
    assert metadata["model_spec"] == {"name": "half", "signature_name": "", "version": "2"}
    signatures = metadata["metadata"]["signature_def"]["signature_def"]
    assert signatures.keys() == {"serving_default", "pair", "echo", "total"}
    shape = {"dim": [{"size": "-1", "name": ""}, {"size": "1", "name": ""}], "unknown_rank": False}
    assert signatures["pair"]["inputs"]["x"] == {"dtype": "DT_FLOAT", "tensor_shape": shape, "name": "x:0"}


def test_predict_over_grpc_answers_in_typed_fields(stubs):
    reply = stubs.predict({"name": "half", "version_label": "stable"}, {"x": np.float32([[2], [4]])})
    assert reply.outputs["y"].float_val == [3, 4]
    assert (reply.model_spec.version.value, reply.model_spec.signature_name) == (2, "serving_default")
    inputs = {"x": np.float32([[1]]), "other": np.float32([[1, 2]])}
    assert list(stubs.predict({"name": "half", "signature_name": "pair"}, inputs, output_filter=["sum"]).outputs) == [
        "sum"
    ]


def test_every_type_over_grpc(stubs):
    arrays = {name: np.array([[0, 1, 100]]).astype(name) for name in ECHOED_TYPES if name != "string"}
    arrays["string"] = np.array([[b"", b"\xff\x00", base64.b64encode(b"a")]], object)
    outputs = stubs.predict({"name": "echo"}, arrays).outputs
    for name, array in arrays.items():
        np.testing.assert_array_equal(stubs.tf.make_ndarray(outputs[f"{name}_out"]), array, strict=True)


def filled(*shape):
    return {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": size} for size in shape]}, "float_val": [2]}


def test_a_short_list_is_continued_with_its_last_value(stubs):
    assert stubs.predict({"name": "half"}, {"x": filled(3, 1)}).outputs["y"].float_val == [4, 4, 4]


@pytest.mark.parametrize(
    ("spec", "inputs", "fields", "code"),
    [
        ({"name": "absent"}, {"x": filled(1, 1)}, {}, "NOT_FOUND"),
        ({"name": "half", "version": {"value": 0}}, {"x": filled(1, 1)}, {}, "NOT_FOUND"),
        ({"name": "half", "signature_name": "other"}, {"x": filled(1, 1)}, {}, "FAILED_PRECONDITION"),
        ({"name": "half"}, {"z": filled(1, 1)}, {}, "INVALID_ARGUMENT"),
        ({"name": "half"}, {"x": filled(-1, 1)}, {}, "INVALID_ARGUMENT"),
        ({"name": "half"}, {"x": filled(1, 1)}, {"output_filter": ["y", "y"]}, "INVALID_ARGUMENT"),
        ({"name": "half"}, {"x": filled(2**30, 1)}, {}, "RESOURCE_EXHAUSTED"),
    ],
)
def test_refusals_over_grpc(stubs, spec, inputs, fields, code):
    with pytest.raises(grpc.RpcError) as caught:
        stubs.predict(spec, inputs, **fields)
    assert caught.value.code().name == code


def test_status_and_metadata_over_grpc(stubs):
    status = stubs.models.GetModelStatus(
        stubs.apis.get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "half"})
    )
    assert [(each.version, each.state) for each in status.model_version_status] == [(3, 30), (2, 30)]
    messages = stubs.apis.get_model_metadata_pb2
    request = messages.GetModelMetadataRequest(model_spec={"name": "half"}, metadata_field=["signature_def"])
    signatures = messages.SignatureDefMap()
    assert stubs.prediction.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
    described = signatures.signature_def["pair"].inputs["other"]
    assert (described.name, described.dtype, [dim.size for dim in described.tensor_shape.dim]) == (
        "other:0",
        1,
        [-1, 2],
    )
