"""The stock Triton clients, over HTTP and over gRPC."""

import queue
import re
import uuid
from contextlib import closing

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, shared_memory

from tests.serve.models import ECHOED_TYPES
from tests.support.answers import assert_same
from tests.support.paths import EXAMPLES

PAIR = np.float32([[1, 2]])


class Triton:
    def __init__(self, module, address):
        self.module, self.client = module, module.InferenceServerClient(address)
        self.is_http = module is tritonclient.http

    def inputs(self, arrays):
        return [
            self.module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]

    def infer(self, model, arrays, **options):
        return self.client.infer(model, self.inputs(arrays), **options)

    def describe(self, call, *arguments):
        return getattr(self.client, call)(*arguments, **({} if self.is_http else {"as_json": True}))

    def refusal(self, model, arrays, **options):
        with pytest.raises(InferenceServerException) as caught:
            self.infer(model, arrays, **options)
        codes = {"StatusCode.INVALID_ARGUMENT": "400", "StatusCode.NOT_FOUND": "404"}
        return int(codes.get(caught.value.status(), caught.value.status())), caught.value.message()


@pytest.fixture(params=["http", "grpc"])
def triton(request, server):
    triton = Triton(getattr(tritonclient, request.param), getattr(server, request.param))
    with closing(triton.client):
        yield triton


@pytest.mark.parametrize("model", ["shapes_tf1", "shapes_tf2"])
def test_one_server_gives_the_answers_of_both_tensorflows(triton, model):
    saved = np.load(EXAMPLES / f"answers/{model}.npz")
    result = triton.infer(model, {"picture": saved["picture"][:4]})
    assert_same(result.as_numpy("probabilities"), saved["probabilities"][:4])


def test_health_and_metadata(triton):
    client = triton.client
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("plus", "1") and not client.is_model_ready("plus", "3")
    assert not client.is_model_ready("absent")
    assert "binary_tensor_data" in triton.describe("get_server_metadata")["extensions"]
    metadata = triton.describe("get_model_metadata", "plus")
    assert (metadata["versions"], metadata["platform"]) == (["1", "2"], "tensorflow_graphdef")
    assert [(each["name"], each["datatype"], list(map(int, each["shape"]))) for each in metadata["inputs"]] == [
        ("x", "FP32", [-1, 2])
    ]


def test_a_config_is_completed_from_the_model(triton):
    config = triton.describe("get_model_config", "shapes_tf2")
    config = config if triton.is_http else config["config"]
    assert (config["platform"], config["max_batch_size"]) == ("tensorflow_savedmodel", 4)
    assert config["input"][0]["dims"] == ([8, 8] if triton.is_http else ["8", "8"])
    assert config["output"][0]["data_type"] == "TYPE_FP32"
    assert "dynamic_batching" in config


def test_every_type_comes_back_as_it_went(triton):
    arrays = {name: np.array([[0, 1, 100]]).astype(name) for name in ECHOED_TYPES if name != "string"}
    arrays["string"] = np.array([[b"", b"\xff\x00", "é".encode()]], object)
    arrays["uint64"][0, 0], arrays["int64"][0, 0] = 2**64 - 1, -(2**53) - 1
    result = triton.infer("echo", arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), array, strict=True)


def test_a_tensor_past_grpcs_default_limit(triton):
    large = np.random.default_rng(0).random((3, 400_001), np.float32)
    np.testing.assert_array_equal(triton.infer("same", {"x": large}).as_numpy("y"), large)


def test_versions_and_chosen_outputs(triton):
    assert triton.infer("plus", {"x": PAIR}).as_numpy("y").tolist() == [[3, 4]]
    assert triton.infer("plus", {"x": PAIR}, model_version="1").as_numpy("y").tolist() == [[2, 3]]
    result = triton.infer("add", {"a": PAIR, "b": 3 * PAIR}, outputs=[triton.module.InferRequestedOutput("gap")])
    assert result.as_numpy("gap").tolist() == [[-2, -4]] and result.as_numpy("sum") is None


def test_a_reshape_an_ensemble_and_a_model_from_tensorflow_servings_list(triton):
    assert triton.infer("reshaped", {"x": np.float32([[1, 2, 3, 4]])}).as_numpy("y").tolist() == [[10]]
    assert triton.infer("flow", {"first": PAIR}).as_numpy("last").tolist() == [[3, 5]]
    assert triton.infer("half", {"x": np.float32([[4]])}).as_numpy("y").tolist() == [[5]]


def test_classification_with_labels(triton, pictures):
    wanted = [triton.module.InferRequestedOutput("probabilities", class_count=9)]
    classes = triton.infer("shapes_tf1", {"picture": pictures["picture"]}, outputs=wanted).as_numpy("probabilities")
    labels = (EXAMPLES / "models/shapes_tf1/labels.txt").read_text().split()
    assert classes.shape == (8, 4)
    for row, scores in zip(classes, pictures["probabilities"], strict=True):
        score, index, label = row[0].decode().split(":")
        assert (int(index), label) == (scores.argmax(), labels[scores.argmax()])
        assert float(score) == pytest.approx(scores.max(), abs=1e-5)


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression(triton, coding):
    keys = (
        ["request_compression_algorithm", "response_compression_algorithm"]
        if triton.is_http
        else ["compression_algorithm"]
    )
    array = np.arange(30_000, dtype=np.float32)[None]
    np.testing.assert_array_equal(
        triton.infer("same", {"x": array}, **dict.fromkeys(keys, coding)).as_numpy("y"), array
    )


@pytest.mark.parametrize(
    ("model", "arrays", "status", "words"),
    [
        ("plus", {"z": PAIR}, 400, "Unknown input 'z'. The model takes 'x'"),
        ("add", {"a": PAIR}, 400, "Missing input 'b'"),
        ("plus", {"x": PAIR.astype(np.float64)}, 400, "'x' has type float64, but must be float32"),
        ("plus", {"x": np.float32([[1, 2, 3]])}, 400, r"'x' has shape \[1, 3\], but must be \[\?, 2\]"),
        ("plus", {"x": np.zeros((9, 2), np.float32)}, 400, "batch of 9, but must have 1 to 8"),
        ("plus", {"x": np.zeros((0, 2), np.float32)}, 400, "batch of 0"),
        ("add", {"a": np.zeros((16, 25), "f"), "b": np.zeros((16, 19), "f")}, 400, r"'a' \[16, 25\], 'b' \[16, 19\]"),
        ("add", {"a": np.zeros((2, 2), "f"), "b": PAIR}, 400, r"'a' is \[2, 2\], 'b' is \[1, 2\]"),
        ("pluss", {"x": PAIR}, 404, "^Request for unknown model: 'pluss'.*Did you mean 'plus'"),
    ],
)
def test_a_refusal_names_its_cause(triton, model, arrays, status, words):
    got, message = triton.refusal(model, arrays)
    assert got == status and re.search(words, message), message


def test_unknown_version_and_output(triton):
    assert triton.refusal("plus", {"x": PAIR}, model_version="7")[0] == 404
    wanted = [triton.module.InferRequestedOutput("z")]
    assert triton.refusal("plus", {"x": PAIR}, outputs=wanted) == (400, "Unknown output 'z'. The model gives 'y'.")


def test_statistics_count_rows_and_runs_but_not_refusals(triton):
    def counts():
        [stats] = triton.describe("get_inference_statistics", "reshaped")["model_stats"]
        pairs = [stats["inference_stats"][name].get("count", 0) for name in ("success", "fail")]
        return np.array([stats.get("inference_count", 0), stats.get("execution_count", 0), *pairs], int)

    before = counts()
    triton.infer("reshaped", {"x": np.zeros((3, 4), np.float32)})
    triton.refusal("reshaped", {"x": PAIR})
    assert (counts() - before).tolist() == [3, 1, 1, 0]


def test_models_cannot_be_loaded_or_unloaded_by_default(triton):
    for command in (triton.client.load_model, triton.client.unload_model):
        with pytest.raises(InferenceServerException, match="--model-control-mode explicit"):
            command("plus")
    assert triton.client.is_model_ready("plus")


def test_shared_memory(triton):
    name = uuid.uuid4().hex
    region = shared_memory.create_shared_memory_region(name, f"/{name}", 64)
    try:
        shared_memory.set_shared_memory_region(region, [PAIR], offset=8)
        triton.client.register_system_shared_memory(name, f"/{name}", 56, offset=8)
        assert name in str(triton.describe("get_system_shared_memory_status"))
        given, wanted = triton.module.InferInput("x", [1, 2], "FP32"), triton.module.InferRequestedOutput("y")
        given.set_shared_memory(name, 8)
        wanted.set_shared_memory(name, 8, offset=16)
        triton.client.infer("plus", [given], outputs=[wanted])
        assert shared_memory.get_contents_as_numpy(region, np.float32, [2], offset=24).tolist() == [3, 4]

        for size, offset, words in [(4, 16, "takes 8 bytes, but has 4"), (8, 52, "do not lie within")]:
            wanted.set_shared_memory(name, size, offset=offset)
            with pytest.raises(InferenceServerException, match=words):
                triton.client.infer("plus", [given], outputs=[wanted])
        with pytest.raises(InferenceServerException, match="must be a name"):
            triton.client.register_system_shared_memory("nested", f"/../shm/{name}", 8)
        triton.client.unregister_system_shared_memory(name)
        with pytest.raises(InferenceServerException, match="Unable to find"):
            triton.client.infer("plus", [given])
    finally:
        shared_memory.destroy_shared_memory_region(region)


def test_a_stream_answers_in_order_and_outlives_a_bad_request(server):
    triton, replies = Triton(tritonclient.grpc, server.grpc), queue.Queue()
    with closing(triton.client) as client:
        client.start_stream(lambda result, error: replies.put((result, error)))
        for number in range(100):
            client.async_stream_infer(
                "plus", triton.inputs({"z" if number == 5 else "x": PAIR * number}), request_id=str(number)
            )
        for number in range(100):
            result, error = replies.get(timeout=30)
            if number == 5:
                assert "Unknown input 'z'" in error.message()
                continue
            assert result.get_response().id == str(number)
            assert result.get_response().parameters["triton_final_response"].bool_param
            np.testing.assert_array_equal(result.as_numpy("y"), PAIR * number + 2)


def test_typed_contents_and_the_standard_health_check(server):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "contents": {"fp32_contents": [1, 2]}}
    request = service_pb2.ModelInferRequest(model_name="plus", inputs=[tensor])
    with grpc.insecure_channel(server.grpc) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert stub.ModelInfer(request).raw_output_contents == [np.float32([3, 4]).tobytes()]
        request.raw_input_contents.append(PAIR.tobytes())
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            stub.ModelInfer(request)
        with pytest.raises(grpc.RpcError, match="not a valid ModelInferRequest"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
