"""The gRPC methods."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.formats.schemas import Schema
from graphkiln.serve.core.catalog import Region
from graphkiln.serve.datatypes import DATATYPES, pack, unpack
from graphkiln.serve.errors import refusal
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.grpc import Rpc, StreamRpc, parse
from graphkiln.serve.front.statistics import Trace
from graphkiln.serve.kserve import inference, management, shared_memory

kserve = Schema("kserve", package="inference")
_Request, _Response, _StreamResponse = (
    kserve.ModelInferRequest,
    kserve.ModelInferResponse,
    kserve.ModelStreamInferResponse,
)

_MAX_STREAMED_AT_ONCE = 64
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{datatype: f"{datatype.lower()}_contents" for datatype in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


def _plain(parameters: Any) -> dict[str, Any]:
    return {key: value for key, choice in parameters.items() for _, value in choice.ListFields()} if parameters else {}


def _decode_inputs(frontend: Frontend, request: Any) -> dict[str, np.ndarray]:
    inputs: dict[str, np.ndarray] = {}
    blocks = iter(request.raw_input_contents)
    for tensor in request.inputs:
        name, shape = tensor.name, tensor.shape[:]
        dtype = inference.check_input(name, tensor.datatype, shape, inputs)
        if place := shared_memory.place_of(frontend, _plain(tensor.parameters), f"input {name!r}"):
            values = unpack(name, place.read(), dtype, shape)
        elif not request.raw_input_contents:
            values = _listed_values(tensor, dtype)
        elif tensor.HasField("contents"):
            raise InputError(f"Input {name!r} has contents, which cannot be used beside raw_input_contents.")
        else:
            values = unpack(name, memoryview(next(blocks, b"")), dtype, shape)
        inputs[name] = inference.shaped(name, values, shape)
    if next(blocks, None) is not None:
        raise InputError("The request has more raw_input_contents than inputs.")
    return inputs


def _listed_values(tensor: Any, dtype: np.dtype) -> np.ndarray:
    if tensor.datatype not in _CONTENTS:
        raise InputError(f"Input {tensor.name!r} is {tensor.datatype}, which must be sent in raw_input_contents.")
    try:
        return np.array(getattr(tensor.contents, _CONTENTS[tensor.datatype])[:], dtype)
    except OverflowError:
        raise InputError(f"Input {tensor.name!r} holds a value out of range for {tensor.datatype}.") from None


async def _infer(frontend: Frontend, request: Any, trace: Trace) -> Any:
    servable = inference.find(frontend, request.model_name, request.model_version, trace)
    wanted = [(output.name, _plain(output.parameters)) for output in request.outputs]
    inputs = _decode_inputs(frontend, request)
    answers = await inference.Call(frontend, servable, wanted, _plain(request.parameters)).infer(trace, inputs)
    response = _Response(model_name=servable.name, model_version=str(servable.version), id=request.id)
    for name, array, _, place in answers:
        response.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        response.raw_output_contents.append(b"" if place else bytes(pack(array)))
    return response


async def _stream_infer(frontend: Frontend, requests: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Requests run side by side, so that they can be batched, and are answered in order."""
    running: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
    room = asyncio.Semaphore(_MAX_STREAMED_AT_ONCE)

    async def read() -> None:
        try:
            async for data in requests:
                await room.acquire()
                running.put_nowait(asyncio.create_task(_answer_streamed(frontend, data)))
        finally:
            running.put_nowait(None)

    reader = asyncio.create_task(read())
    try:
        while task := await running.get():
            yield await task
            room.release()
        await reader
    finally:
        reader.cancel()
        while not running.empty() and (task := running.get_nowait()):
            task.cancel()


async def _answer_streamed(frontend: Frontend, data: bytes) -> bytes:
    request = _Request()
    try:
        with frontend.tracing("GRPC") as trace:
            request = parse(_Request, data)
            reply = _StreamResponse(infer_response=await _infer(frontend, request, trace))
            reply.infer_response.parameters["triton_final_response"].bool_param = True
    except Exception as error:
        reply = _StreamResponse(error_message=refusal(error).message, infer_response={"id": request.id})
    return reply.SerializeToString()


async def _server_live(frontend: Frontend, request: Any) -> dict[str, Any]:
    return {"value": True}


async def _server_ready(frontend: Frontend, request: Any) -> dict[str, Any]:
    return {"value": frontend.catalog.ready}


async def _health(frontend: Frontend, request: Any) -> dict[str, Any]:
    return {"status": "SERVING" if frontend.catalog.ready else "NOT_SERVING"}


async def _server_metadata(frontend: Frontend, request: Any) -> dict[str, Any]:
    return management.server_metadata()


async def _model_ready(frontend: Frontend, request: Any) -> dict[str, Any]:
    return {"value": frontend.catalog.is_serving(request.name, inference.version_number(request.version))}


async def _model_metadata(frontend: Frontend, request: Any) -> dict[str, Any]:
    return management.model_metadata(frontend.catalog, request.name, request.version)


async def _model_config(frontend: Frontend, request: Any) -> dict[str, Any]:
    return {"config": frontend.catalog.find(request.name, inference.version_number(request.version)).config}


async def _statistics(frontend: Frontend, request: Any) -> dict[str, Any]:
    return await management.statistics(frontend, request.name, request.version)


async def _repository_index(frontend: Frontend, request: Any) -> dict[str, Any]:
    return {"models": await management.repository_index(frontend, request.ready)}


async def _load(frontend: Frontend, request: Any) -> None:
    await management.load(frontend, request.model_name, _plain(request.parameters))


async def _unload(frontend: Frontend, request: Any) -> None:
    await management.unload(frontend, request.model_name, _plain(request.parameters))


async def _region_status(frontend: Frontend, request: Any) -> dict[str, Any]:
    return {"regions": {region["name"]: region for region in shared_memory.status(frontend, request.name)}}


async def _register_region(frontend: Frontend, request: Any) -> None:
    await shared_memory.register(frontend, Region(request.name, request.key, request.offset, request.byte_size))


async def _unregister_region(frontend: Frontend, request: Any) -> None:
    await frontend.core.unregister_region(request.name)


async def _nothing(frontend: Frontend, request: Any) -> None:
    """There are never CUDA regions to list or clear, but perf_analyzer asks."""


_SERVICE = "inference.GRPCInferenceService"


def _rpc(method: str, request: str, response: str, handler: Callable[..., Awaitable[Any]], token: bool = True) -> Rpc:
    """A method whose handler gives the fields of its reply."""

    async def answer(frontend: Frontend, message: Any, trace: Trace) -> Any:
        return getattr(kserve, response)(**await handler(frontend, message) or {})

    return Rpc(method if "/" in method else f"{_SERVICE}/{method}", getattr(kserve, request), answer, token)


RPCS: list[Rpc | StreamRpc] = [
    Rpc(f"{_SERVICE}/ModelInfer", _Request, _infer),
    StreamRpc(f"{_SERVICE}/ModelStreamInfer", _stream_infer),
    _rpc("grpc.health.v1.Health/Check", "Empty", "HealthCheckResponse", _health, token=False),
    _rpc("ServerLive", "Empty", "Flag", _server_live, token=False),
    _rpc("ServerReady", "Empty", "Flag", _server_ready, token=False),
    _rpc("ServerMetadata", "Empty", "ServerMetadataResponse", _server_metadata),
    _rpc("ModelReady", "ModelRequest", "Flag", _model_ready),
    _rpc("ModelMetadata", "ModelRequest", "ModelMetadataResponse", _model_metadata),
    _rpc("ModelConfig", "ModelRequest", "ModelConfigResponse", _model_config),
    _rpc("ModelStatistics", "ModelRequest", "ModelStatisticsResponse", _statistics),
    _rpc("RepositoryIndex", "RepositoryIndexRequest", "RepositoryIndexResponse", _repository_index),
    _rpc("RepositoryModelLoad", "RepositoryModelRequest", "Empty", _load),
    _rpc("RepositoryModelUnload", "RepositoryModelRequest", "Empty", _unload),
    _rpc("SystemSharedMemoryStatus", "Region", "SystemSharedMemoryStatusResponse", _region_status),
    _rpc("SystemSharedMemoryRegister", "Region", "Empty", _register_region),
    _rpc("SystemSharedMemoryUnregister", "Region", "Empty", _unregister_region),
    _rpc("CudaSharedMemoryStatus", "Empty", "Empty", _nothing),
    _rpc("CudaSharedMemoryUnregister", "Empty", "Empty", _nothing),
]
