"""What the serving benchmarks share: a repository of given models, requests, and the check of answers."""

import json
import re

import numpy as np

from graphkiln.engine.file import is_engine
from graphkiln.formats.locate import SAVED_MODEL_FILES, locate
from graphkiln.serve.datatypes import DATATYPES, DTYPES, pack, unpack
from graphkiln.serve.kserve.grpc import kserve

INFER = "/inference.GRPCInferenceService/ModelInfer"

_FP32_TOLERANCE, _REDUCED_TOLERANCE = 1e-3, 0.05  # as shares of the largest value


def read_samples(folder, batch):
    """The inputs and TensorFlow's answers in a folder's `io.npz`, cut or repeated to `batch` rows."""
    with np.load(folder / "io.npz") as file:
        arrays = {key: np.resize(array, (batch, *array.shape[1:])) for key, array in file.items()}
    arrays = {key: array.astype(object) if array.dtype.kind == "S" else array for key, array in arrays.items()}
    return [
        {key.removeprefix(side): a for key, a in arrays.items() if key.startswith(side)} for side in ("in/", "out/")
    ]


def stock_repository(repository, folders, max_batch_size):
    """Link the model in each folder into a Triton repository, under the folder's name, with its samples' shapes."""
    for folder in folders:
        version, model = repository / folder.name / "1", locate(folder.resolve())
        version.mkdir(parents=True)
        if model.name in SAVED_MODEL_FILES:
            (version / "model.savedmodel").symlink_to(model.parent)
        else:
            (version / ("model.engine" if is_engine(model) else "model.graphdef")).symlink_to(model)
        inputs, outputs = read_samples(folder, 1)
        lines = [f"max_batch_size: {max_batch_size}"]
        lines += [f'input {{ name: "{name}" dims: {list(array.shape[1:])} }}' for name, array in inputs.items()]
        lines += [f'output {{ name: "{name}" }}' for name in outputs]
        (version.parent / "config.pbtxt").write_text("\n".join(lines))


def _described(inputs):
    return [{"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape} for name, array in inputs.items()]


def json_request(inputs, flat=False):
    """tritonclient writes each tensor as one flat list."""
    lists = {name: (array.ravel() if flat else array).tolist() for name, array in inputs.items()}
    tensors = [each | {"data": lists[each["name"]]} for each in _described(inputs)]
    return json.dumps({"inputs": tensors}, default=bytes.decode).encode()


def read_json_reply(reply):
    return {
        each["name"]: np.array(each["data"], DTYPES[each["datatype"]]).reshape(each["shape"])
        for each in reply["outputs"]
    }


def grpc_request(model, inputs):
    blocks = [bytes(pack(array)) for array in inputs.values()]
    message = kserve.ModelInferRequest(model_name=model, inputs=_described(inputs), raw_input_contents=blocks)
    return message.SerializeToString()


def infer_over_grpc(channel, request):
    reply = kserve.ModelInferResponse.FromString(channel.unary_unary(INFER)(request, timeout=120))
    pairs = zip(reply.outputs, reply.raw_output_contents, strict=True)
    return {
        each.name: unpack(each.name, memoryview(block), DTYPES[each.datatype], each.shape[:]).reshape(each.shape)
        for each, block in pairs
    }


def check_answers(got, wanted, precision):
    """The largest error, as a share of the largest value. It raises if that is more than the precision explains."""
    assert {name: a.shape for name, a in got.items()} == {name: a.shape for name, a in wanted.items()}
    error = max(np.abs(got[name] - array).max() / np.abs(array).max() for name, array in wanted.items())
    assert error <= (_FP32_TOLERANCE if precision == "fp32" else _REDUCED_TOLERANCE), (
        f"the answers are off by {error:.1e}"
    )
    return error


def statistics(server, model):
    return server.get(f"/v2/models/{model}/stats")[1]["model_stats"][0]


def stage_means(server, model):
    """From the server's own metrics."""
    text = server.get("/metrics")[1].decode()
    sums, counts = (
        dict(re.findall(rf'graphkiln_stage_seconds_{part}{{model="{model}",stage="(\w+)".*}} (\S+)', text))
        for part in ("sum", "count")
    )
    return ", ".join(f"{stage} {float(total) / float(counts[stage]) * 1000:.3f}" for stage, total in sums.items())
