"""The HTTP endpoints."""

from typing import Any

from aiohttp import hdrs

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.serve.core.catalog import Region
from graphkiln.serve.files.config import as_dict, triton
from graphkiln.serve.front.http import Exchange, Route
from graphkiln.serve.front.json_data import member
from graphkiln.serve.front.json_text import parse_object
from graphkiln.serve.front.lists.numbers import long_lists
from graphkiln.serve.front.reply import Reply, json_reply
from graphkiln.serve.kserve import inference, management, shared_memory
from graphkiln.serve.kserve.http_bodies import RAW_HEAD, decode_head, decode_raw_input, encode_reply, read_inputs
from graphkiln.serve.kserve.http_repeats import USUAL_HEAD_BYTES, Repeat, recognise


async def _infer(exchange: Exchange, name: str, version: str = "") -> Reply:
    frontend, request, body, json_length, trace = exchange
    if json_length is not None and json_length <= USUAL_HEAD_BYTES:
        servable = inference.find(frontend, name, version, trace)
        head = recognise(frontend, servable, body[:json_length].tobytes(), len(body)) if json_length else RAW_HEAD
    else:
        lists = await long_lists(body[:json_length], frontend.list_reader)
        servable = inference.find(frontend, name, version, trace)
        head = decode_head(body[:json_length], lists)
        del lists  # They are larger than the tensors, and must not wait in the queue with them.
    if isinstance(head, Repeat):
        reply = head.reply(await head.call.run(trace, head.inputs(body)))
    else:
        binary = body[len(body) if json_length is None else json_length :]
        inputs = decode_raw_input(body, servable.interface) if head is RAW_HEAD else read_inputs(frontend, head, binary)
        answers = await inference.Call(frontend, servable, head.wanted, head.parameters).infer(trace, inputs)
        reply = encode_reply(servable, head, answers)
    accepted = request.headers.get(hdrs.ACCEPT_ENCODING)
    return await reply.compressed(accepted) if accepted else reply


def _health(ready: bool) -> Reply:
    return Reply(status=200 if ready else 400)


def _document(exchange: Exchange) -> dict[str, Any]:
    return parse_object(exchange.body) if exchange.body else {}


async def _server_live(exchange: Exchange) -> Reply:
    return _health(True)


async def _server_ready(exchange: Exchange) -> Reply:
    return _health(exchange.frontend.catalog.ready)


async def _server_metadata(exchange: Exchange) -> Reply:
    return json_reply(management.server_metadata())


async def _model_ready(exchange: Exchange, name: str, version: str = "") -> Reply:
    if not exchange.frontend.catalog.is_serving(name, inference.version_number(version)):
        raise InputError("Model version not ready")
    return _health(True)


async def _model_metadata(exchange: Exchange, name: str, version: str = "") -> Reply:
    return json_reply(management.model_metadata(exchange.frontend.catalog, name, version))


async def _model_config(exchange: Exchange, name: str, version: str = "") -> Reply:
    servable = exchange.frontend.catalog.find(name, inference.version_number(version))
    return json_reply(as_dict(triton.ModelConfig.FromString(servable.config)))


async def _statistics(exchange: Exchange, name: str = "", version: str = "") -> Reply:
    return json_reply(await management.statistics(exchange.frontend, name, version))


async def _repository_index(exchange: Exchange) -> Reply:
    ready_only = member(_document(exchange), "ready", bool, "the request", False)
    return json_reply(await management.repository_index(exchange.frontend, ready_only))


async def _control(exchange: Exchange, name: str, action: str) -> Reply:
    parameters = member(_document(exchange), "parameters", dict, "the request", {})
    await (management.load if action == "load" else management.unload)(exchange.frontend, name, parameters)
    return Reply()


async def _region_status(exchange: Exchange, memory: str, name: str = "") -> Reply:
    return json_reply(shared_memory.status(exchange.frontend, name) if memory == "system" else [])


async def _register_region(exchange: Exchange, memory: str, name: str) -> Reply:
    if memory != "system":
        raise UnsupportedError("graphkiln has no CUDA shared memory. Use system shared memory.")
    document, owner = _document(exchange), "the request"
    key, size = member(document, "key", str, owner), member(document, "byte_size", int, owner)
    await shared_memory.register(exchange.frontend, Region(name, key, member(document, "offset", int, owner, 0), size))
    return Reply()


async def _unregister_region(exchange: Exchange, memory: str, name: str = "") -> Reply:
    if memory == "system":  # perf_analyzer clears CUDA's regions too, whichever it uses.
        await exchange.frontend.core.unregister_region(name)
    return Reply()


async def _unsupported(exchange: Exchange, **_: str) -> Reply:
    raise UnsupportedError(f"graphkiln has no {exchange.request.path}. For timings, see its metrics and --log-verbose.")


_MODEL = "/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[0-9]+))?"
_MEMORY = "/v2/(?P<memory>system|cuda)sharedmemory"
_REGION = "/region/(?P<name>[^/]+)"
_SETTINGS = f"/v2/logging|/v2/trace/setting|{_MODEL}/trace/setting"

INFER = Route("POST", f"{_MODEL}/infer", _infer)
ROUTES = [
    INFER,
    Route("GET", "/v2/health/live", _server_live, needs_token=False),
    Route("GET", "/v2/health/ready", _server_ready, needs_token=False),
    Route("GET", "/v2", _server_metadata),
    Route("GET", "/v2/models/stats", _statistics),
    Route("GET", _MODEL, _model_metadata),
    Route("GET", f"{_MODEL}/ready", _model_ready),
    Route("GET", f"{_MODEL}/config", _model_config),
    Route("GET", f"{_MODEL}/stats", _statistics),
    Route("POST", "/v2/repository/index", _repository_index),
    Route("POST", "/v2/repository/models/(?P<name>[^/]+)/(?P<action>load|unload)", _control),
    Route("GET", f"{_MEMORY}(?:{_REGION})?/status", _region_status),
    Route("POST", f"{_MEMORY}{_REGION}/register", _register_region),
    Route("POST", f"{_MEMORY}(?:{_REGION})?/unregister", _unregister_region),
    Route("GET", _SETTINGS, _unsupported),
    Route("POST", _SETTINGS, _unsupported),
]
