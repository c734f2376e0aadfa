"""Our statements of the protocols' messages, against those in the stock clients."""

import importlib

from tritonclient.grpc import model_config_pb2, service_pb2

from graphkiln.serve.files.config import triton
from graphkiln.serve.files.models_config import serving
from graphkiln.serve.kserve.grpc import RPCS, kserve
from graphkiln.serve.tfserving import grpc as tfserving_grpc


def differences(ours, theirs, seen=()):
    """Each field of ours must be theirs too, with the same number and wire form. Ours may leave a message as bytes."""
    for field in () if ours.full_name in seen else ours.fields:
        other = theirs.fields_by_number.get(field.number)
        unparsed = other and field.type == field.TYPE_BYTES and other.type in (other.TYPE_MESSAGE, other.TYPE_STRING)
        if not other or field.is_repeated != other.is_repeated or (field.type != other.type and not unparsed):
            yield field.full_name
        elif field.message_type:
            yield from differences(field.message_type, other.message_type, (*seen, ours.full_name))


def test_the_model_config_is_complete():
    assert not list(differences(triton.ModelConfig.DESCRIPTOR, model_config_pb2.ModelConfig.DESCRIPTOR))
    assert not list(differences(model_config_pb2.ModelConfig.DESCRIPTOR, triton.ModelConfig.DESCRIPTOR))


def test_kserve():
    [service] = service_pb2.DESCRIPTOR.services_by_name.values()
    assert {rpc.path for rpc in RPCS if "health" not in rpc.path} <= {
        f"{service.full_name}/{m.name}" for m in service.methods
    }
    theirs = service_pb2.DESCRIPTOR.message_types_by_name
    names = set(kserve.Empty.DESCRIPTOR.file.message_types_by_name) & set(theirs)
    assert len(names) > 10
    assert not [fault for name in names for fault in differences(getattr(kserve, name).DESCRIPTOR, theirs[name])]


def test_tensorflow_serving():
    modules = [
        importlib.import_module(f"tensorflow_serving.apis.{name}_service_pb2") for name in ("prediction", "model")
    ]
    pool = modules[0].DESCRIPTOR.pool
    for rpc in tfserving_grpc.RPCS:
        method = pool.FindMethodByName(rpc.path.replace("/", "."))
        assert set(differences(rpc.request_type.DESCRIPTOR, method.input_type)) <= {
            "tensorflow.serving.Input.ExampleList.context"
        }
        assert not list(differences(getattr(serving, method.output_type.name).DESCRIPTOR, method.output_type))
