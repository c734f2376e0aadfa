"""Classify and regress, which feed a model tf.Examples."""

import pytest

from tests.serve import models
from tests.serve.launch import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "estimator"
    models.write_estimator(folder / "1")
    with Server(folder, "--device=cpu") as running:
        yield running


def test_classify_and_regress(server):
    body = {"context": {"bias": 1.0}, "examples": [{"x": 2.0}, {"x": [4.0], "bias": 0.5}]}
    classes = [[["low", -2], ["high", 2]], [["low", -2.5], ["high", 2.5]]]
    assert server.post("/v1/models/estimator:classify", body) == (200, {"results": classes})
    assert server.post("/v1/models/estimator:regress", body | {"signature_name": "regress"}) == (
        200,
        {"results": [2, 2.5]},
    )


@pytest.mark.parametrize(
    ("examples", "words"),
    [([{"x": [1, 1.5]}], "all decimals"), ([], "no examples"), ([{"x": 2**64}], "cannot"), ([{"x": 1.0}], "bias")],
)
def test_bad_examples_are_told_why(server, examples, words):
    status, reply = server.post("/v1/models/estimator:classify", {"examples": examples})
    assert status == 400 and words in reply["error"], reply


def test_classify_and_regress_over_grpc(stubs):
    def example(**features):
        return {"features": {"feature": {name: {"float_list": {"value": [value]}} for name, value in features.items()}}}

    given = {
        "example_list_with_context": {"examples": [example(x=2), example(x=4, bias=0.5)], "context": example(bias=1)}
    }
    classify, regress = {"name": "estimator"}, {"name": "estimator", "signature_name": "regress"}
    classes = stubs.prediction.Classify(
        stubs.apis.classification_pb2.ClassificationRequest(model_spec=classify, input=given)
    )
    assert [(each.label, each.score) for each in classes.result.classifications[1].classes] == [
        ("low", -2.5),
        ("high", 2.5),
    ]
    values = stubs.prediction.Regress(stubs.apis.regression_pb2.RegressionRequest(model_spec=regress, input=given))
    assert [each.value for each in values.result.regressions] == [2, 2.5]
    tasks = [
        {"model_spec": classify, "method_name": "tensorflow/serving/classify"},
        {"model_spec": regress, "method_name": "tensorflow/serving/regress"},
    ]
    both = stubs.prediction.MultiInference(
        stubs.apis.inference_pb2.MultiInferenceRequest(tasks=tasks, input=given)
    ).results
    assert (both[0].classification_result, both[1].regression_result) == (classes.result, values.result)
