import grpc
import numpy as np
import pytest

from tests.serve import models
from tests.serve.launch import Server
from tests.support.paths import EXAMPLES

MODELS_CONFIG = """
model_config_list {{
  config {{ name: "half" base_path: "{0}/half" model_platform: "tensorflow"
           model_version_policy {{ all {{}} }} version_labels {{ key: "stable" value: 2 }} }}
}}
"""


@pytest.fixture(scope="session")
def model_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models.write_repository(folder / "repository")
    models.write_half_plus(folder / "half/02", 2)
    models.write_half_plus(folder / "half/00000003", 3)
    (folder / "models.config").write_text(MODELS_CONFIG.format(folder))
    return folder


@pytest.fixture(scope="package", params=[0, 2], ids=["alone", "workers"])
def server(request, model_files):
    """One server with every kind of model. It must behave the same with workers as without."""
    sources = ["--model-repository", EXAMPLES / "models", "--model-repository", model_files / "repository"]
    sources += ["--model-config-file", model_files / "models.config"]
    limits = ["--allow-client-shm", f"--max-request-bytes={8 << 20}", "--device=cpu"]
    with Server(*sources, *limits, f"--workers={request.param}") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def pictures():
    """Eight pictures, and the probabilities that TensorFlow 1.15 gave for them."""
    return dict(np.load(EXAMPLES / "answers/shapes_tf1.npz"))


class Stubs:
    def __init__(self, channel):
        import tensorflow
        from tensorflow_serving import apis
        from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc

        self.tf, self.apis = tensorflow, apis
        self.prediction = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        self.models = model_service_pb2_grpc.ModelServiceStub(channel)

    def predict(self, spec, inputs, **fields):
        tensors = {name: self.tf.make_tensor_proto(a) if isinstance(a, np.ndarray) else a for name, a in inputs.items()}
        return self.prediction.Predict(self.apis.predict_pb2.PredictRequest(model_spec=spec, inputs=tensors, **fields))


@pytest.fixture
def stubs(server):
    with grpc.insecure_channel(server.grpc) as channel:
        yield Stubs(channel)
