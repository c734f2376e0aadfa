"""Message classes for our own statements of other programs' wire formats.

Each schema lives in a private descriptor pool, so it cannot clash with TensorFlow's or a client's own
classes. `tools/compile_schemas.py` turns each `.proto` file into the `.binpb` file that is read here.
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


class Schema:
    """The messages of one `.proto` file, as attributes."""

    def __init__(self, name: str, package: str) -> None:
        compiled = resources.files(__name__).joinpath(f"{name}.binpb").read_bytes()
        self.package = package
        self.pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
            self.pool.Add(file)

    def __getattr__(self, message: str) -> Any:
        try:
            return message_factory.GetMessageClass(self.pool.FindMessageTypeByName(f"{self.package}.{message}"))
        except KeyError:
            raise AttributeError(message) from None


tensorflow = Schema("tensorflow", package="tensorflow")
