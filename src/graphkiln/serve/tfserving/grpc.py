"""The gRPC methods of PredictionService and ModelService."""

import asyncio
from collections.abc import Sequence
from typing import Any

from google.protobuf import json_format

from graphkiln.errors import InputError
from graphkiln.serve.core.catalog import Method
from graphkiln.serve.core.interface import choose_outputs
from graphkiln.serve.files.models_config import serving
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.grpc import Rpc
from graphkiln.serve.front.statistics import Trace
from graphkiln.serve.tfserving import methods
from graphkiln.serve.tfserving.tensors import decode_examples, decode_inputs, encode_tensor

_PredictResponse = serving.PredictResponse


def _wanted(spec: Any) -> tuple[str, int | None, str | None]:
    version = spec.version.value if spec.HasField("version") else None
    return spec.name, version, spec.version_label if spec.HasField("version_label") else None


def _find(frontend: Frontend, spec: Any, trace: Trace, api: str) -> tuple[Method, dict[str, Any]]:
    """The signature that a request asks for, and the ModelSpec of its reply."""
    trace.api = api
    servable = frontend.find(spec.name, methods.resolve(frontend.catalog, *_wanted(spec)), trace)
    method = servable.method(spec.signature_name)
    return method, {"name": servable.name, "version": {"value": servable.version}, "signature_name": method.name}


async def _predict(frontend: Frontend, request: Any, trace: Trace) -> Any:
    method, spec = _find(frontend, request.model_spec, trace, "predict")
    names = choose_outputs(method.signature, request.output_filter[:])
    inputs = decode_inputs(request.inputs, frontend.settings.max_request_bytes)
    outputs = await methods.predict(frontend, trace, method, inputs)
    response = _PredictResponse(model_spec=spec)
    for name in names:
        encode_tensor(outputs[name], response.outputs[name], frontend.settings.tensor_content)
    return response


async def _classification(frontend: Frontend, spec: Any, examples: Sequence[bytes], trace: Trace) -> tuple[Any, Any]:
    method, used = _find(frontend, spec, trace, "classify")
    result = serving.ClassificationResult()
    for labels, scores in zip(*await methods.classify(frontend, trace, method, examples), strict=True):
        classes = [{"label": label, "score": score} for label, score in zip(labels, scores.tolist(), strict=True)]
        result.classifications.add(classes=classes)
    return used, result


async def _regression(frontend: Frontend, spec: Any, examples: Sequence[bytes], trace: Trace) -> tuple[Any, Any]:
    method, used = _find(frontend, spec, trace, "regress")
    values = await methods.regress(frontend, trace, method, examples)
    return used, serving.RegressionResult(regressions=[{"value": value} for value in values.tolist()])


async def _classify(frontend: Frontend, request: Any, trace: Trace) -> Any:
    examples = decode_examples(request.input, frontend.settings.max_request_bytes)
    spec, result = await _classification(frontend, request.model_spec, examples, trace)
    return serving.ClassificationResponse(model_spec=spec, result=result)


async def _regress(frontend: Frontend, request: Any, trace: Trace) -> Any:
    examples = decode_examples(request.input, frontend.settings.max_request_bytes)
    spec, result = await _regression(frontend, request.model_spec, examples, trace)
    return serving.RegressionResponse(model_spec=spec, result=result)


_TASKS = {
    "tensorflow/serving/classify": (_classification, "classification_result"),
    "tensorflow/serving/regress": (_regression, "regression_result"),
}


async def _multi_inference(frontend: Frontend, request: Any, _: Trace) -> Any:
    tasks = request.tasks
    if len({task.model_spec.name for task in tasks}) != 1:
        raise InputError("A multi-inference request needs one or more tasks, all for the same model.")
    if len({task.model_spec.signature_name for task in tasks}) < len(tasks):
        raise InputError("A multi-inference request may name each signature only once.")
    if unknown := [task.method_name for task in tasks if task.method_name not in _TASKS]:
        raise InputError(f"The method_name is {unknown[0]!r}, but must be one of {', '.join(_TASKS)}.")
    examples = decode_examples(request.input, frontend.settings.max_request_bytes)

    async def answer(task: Any) -> dict[str, Any]:
        run, field = _TASKS[task.method_name]
        with frontend.tracing("GRPC") as trace:
            spec, result = await run(frontend, task.model_spec, examples, trace)
        return {"model_spec": spec, field: result}

    return serving.MultiInferenceResponse(results=await asyncio.gather(*map(answer, tasks)))


async def _metadata(frontend: Frontend, request: Any, _: Trace) -> Any:
    if set(request.metadata_field) != {"signature_def"}:
        raise InputError("The metadata_field must be 'signature_def'.")
    spec, catalog = request.model_spec, frontend.catalog
    servable = catalog.find(spec.name, methods.resolve(catalog, *_wanted(spec)))
    fields = {"signature_def": methods.signature_defs(servable)}
    signatures = json_format.ParseDict(fields, serving.SignatureDefMap(), ignore_unknown_fields=True)
    packed = {
        "type_url": f"type.googleapis.com/{signatures.DESCRIPTOR.full_name}",
        "value": signatures.SerializeToString(),
    }
    used = {"name": servable.name, "version": {"value": servable.version}}
    return serving.GetModelMetadataResponse(model_spec=used, metadata={"signature_def": packed})


async def _status(frontend: Frontend, request: Any, _: Trace) -> Any:
    return methods.model_status(frontend.catalog, *_wanted(request.model_spec))


async def _reload_config(frontend: Frontend, request: Any, _: Trace) -> Any:
    if not request.config.WhichOneof("config"):
        raise InputError("The request has no model_config_list.")
    await frontend.core.reload_config(request.config.SerializeToString())
    return serving.ReloadConfigResponse(status={})


RPCS = [
    Rpc("tensorflow.serving.PredictionService/Predict", serving.PredictRequest, _predict),
    Rpc("tensorflow.serving.PredictionService/Classify", serving.ExamplesRequest, _classify),
    Rpc("tensorflow.serving.PredictionService/Regress", serving.ExamplesRequest, _regress),
    Rpc("tensorflow.serving.PredictionService/MultiInference", serving.MultiInferenceRequest, _multi_inference),
    Rpc("tensorflow.serving.PredictionService/GetModelMetadata", serving.GetModelMetadataRequest, _metadata),
    Rpc("tensorflow.serving.ModelService/GetModelStatus", serving.GetModelStatusRequest, _status),
    Rpc("tensorflow.serving.ModelService/HandleReloadConfigRequest", serving.ReloadConfigRequest, _reload_config),
]
