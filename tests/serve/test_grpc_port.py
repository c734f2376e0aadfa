"""The life of a gRPC call: refusals before any handler, a client that goes, and a drain."""

import queue

import grpc
import numpy as np
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.serve import models
from tests.serve.launch import Server, wait_for
from tests.serve.test_lifecycle import HOLD, patched

INFER = "/inference.GRPCInferenceService/ModelInfer"


def request(value, **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2]}
    data = np.float32([value, value]).tobytes()
    return service_pb2.ModelInferRequest(model_name="plus", inputs=[tensor], raw_input_contents=[data], **fields)


def values(reply):
    return np.frombuffer(reply.raw_output_contents[0], np.float32).tolist()


def refusal(call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, timeout=30)
    return caught.value.code().name, caught.value.details()


def test_calls_that_reach_no_handler(server):
    with grpc.insecure_channel(server.grpc) as channel:
        assert refusal(channel.unary_unary("/no/such"), b"") == ("UNIMPLEMENTED", "There is no method /no/such.")
        assert refusal(channel.stream_unary(INFER), iter(())) == ("INVALID_ARGUMENT", "The call has no request.")
        assert refusal(channel.unary_unary(INFER), bytes(9 << 20))[0] == "RESOURCE_EXHAUSTED"
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert "'é\\n'" in refusal(stub.ModelMetadata, service_pb2.ModelMetadataRequest(name="é\n"))[1]
        assert list(stub.ModelStreamInfer(iter(()), timeout=30)) == []
        assert values(stub.ModelInfer(request(1))) == [3, 3]


def test_each_of_many_calls_at_once_gets_its_own_answer(server):
    with grpc.insecure_channel(server.grpc) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        futures = [infer.future(request(number), timeout=60) for number in range(500)]
        assert [values(each.result()) for each in futures] == [[number + 2] * 2 for number in range(500)]


def test_a_stream_does_not_keep_its_messages(tmp_path):
    large = service_pb2.ModelInferRequest(model_name="absent", raw_input_contents=[bytes(4 << 20)])
    with (
        Server(models.write_plus(tmp_path, "plus", 1), "--device=cpu") as server,
        grpc.insecure_channel(server.grpc) as channel,
    ):
        streamed, sizes = queue.Queue(), []
        replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter(streamed.get, None))
        for _ in range(60):
            streamed.put(large)
            assert "absent" in next(replies).error_message
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
        streamed.put(None)
    assert max(sizes) - sizes[0] < 20 * large.ByteSize()


def test_a_client_that_goes_leaves_the_queue_and_a_drain_answers_the_rest(tmp_path):
    models.write_plus(tmp_path / "repository", "plus", 1, config="max_batch_size: 1 instance_group { count: 1 }")

    def await_waiting(count):
        line = f'nv_inference_pending_request_count{{model="plus",version="1"}} {count}.0'
        wait_for(lambda: line in server.get("/metrics")[1].decode())

    arguments = "--model-repository", tmp_path / "repository", "--device=cpu", "--exit-timeout-secs=3"
    with (
        Server(*arguments, command=patched(HOLD.format(str(tmp_path / "go")))) as server,
        grpc.insecure_channel(server.grpc) as channel,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        staying = [stub.ModelInfer.future(request(1)) for _ in range(2)]
        await_waiting(1)
        streamed = queue.Queue()
        leaving = stub.ModelInfer.future(request(1)), stub.ModelStreamInfer(iter([request(1)]))
        await_waiting(3)
        for call in leaving:
            call.cancel()
        await_waiting(1)
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            stub.ModelInfer(request(1), timeout=0.2)
        await_waiting(1)
        endless = stub.ModelStreamInfer(iter(streamed.get, None))
        streamed.put(request(5))
        await_waiting(2)

        server.process.terminate()
        wait_for(lambda: "Stopping" in server.log)
        (tmp_path / "go").touch()
        assert [values(each.result(30)) for each in staying] == [[2, 2]] * 2
        assert values(next(endless).infer_response) == [6, 6]
        assert server.process.wait(30) == 0  # although the stream was still open
        streamed.put(None)
        assert "Traceback" not in server.log
