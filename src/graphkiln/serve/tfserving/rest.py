"""The REST endpoints."""

from google.protobuf import json_format

from graphkiln.errors import InputError
from graphkiln.serve.front.http import Exchange, Route
from graphkiln.serve.front.json_data import member
from graphkiln.serve.front.json_text import json_numbers, parse_object
from graphkiln.serve.front.lists.numbers import long_lists
from graphkiln.serve.front.reply import Reply, json_reply
from graphkiln.serve.tfserving import methods
from graphkiln.serve.tfserving.rest_bodies import decode_examples, decode_predict, encode_predict, json_values


def _wanted(name: str, version: str | None = None, label: str | None = None) -> tuple[str, int | None, str | None]:
    return name, None if version is None else int(version), label


async def _run(exchange: Exchange, api: str, **model: str) -> Reply:
    frontend, trace = exchange.frontend, exchange.trace
    trace.api = api
    lists = await long_lists(exchange.body, frontend.list_reader) if api == "predict" else []
    servable = frontend.find(model["name"], methods.resolve(frontend.catalog, *_wanted(**model)), trace)
    document = parse_object(exchange.body, lists)
    method = servable.method(member(document, "signature_name", str, "the request", ""))
    if api == "predict":
        inputs, by_row = decode_predict(document, method.signature.inputs)
        del document, lists  # They are many times the size of the tensors, and must not wait in the queue with them.
        return json_reply(encode_predict(await methods.predict(frontend, trace, method, inputs), by_row))

    examples = decode_examples(document, frontend.settings.max_request_bytes)
    if api == "regress":
        return json_reply({"results": json_numbers(await methods.regress(frontend, trace, method, examples))})
    labels, scores = await methods.classify(frontend, trace, method, examples)
    rows = zip(json_values("classes", labels), scores, strict=True)
    return json_reply({"results": [list(zip(names, map(json_numbers, row), strict=True)) for names, row in rows]})


async def _status(exchange: Exchange, **model: str) -> Reply:
    status = methods.model_status(exchange.frontend.catalog, *_wanted(**model))
    return json_reply(
        json_format.MessageToDict(status, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
    )


async def _metadata(exchange: Exchange, **model: str) -> Reply:
    catalog = exchange.frontend.catalog
    servable = catalog.find(model["name"], methods.resolve(catalog, *_wanted(**model)))
    spec = {"name": servable.name, "signature_name": "", "version": str(servable.version)}
    signatures = {"signature_def": methods.signature_defs(servable)}
    return json_reply({"model_spec": spec, "metadata": {"signature_def": signatures}})


async def _malformed(exchange: Exchange) -> Reply:
    raise InputError(f"Malformed request: {exchange.request.method} {exchange.request.path}")


_MODEL = "/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"

ROUTES = [
    Route("POST", f"{_MODEL}:(?P<api>predict|classify|regress)", _run),
    Route("GET", _MODEL, _status),
    Route("GET", f"{_MODEL}/metadata", _metadata),
    Route("GET", "/v1/.*", _malformed),
    Route("POST", "/v1/.*", _malformed),
]
