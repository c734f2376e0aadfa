"""tf.Example and tf.SequenceExample for tests."""

import numpy as np

from graphkiln.formats.schemas import Schema

pb = Schema("example", package="tensorflow")

_KINDS = {bytes: "bytes_list", float: "float_list", int: "int64_list"}


def _feature(values):
    """A list of values, a type for an empty list of it, or None for a feature of no kind."""
    if isinstance(values, type):
        return pb.Feature(**{_KINDS[values]: {}})
    return pb.Feature(**{_KINDS[type(values[0])]: {"value": values}}) if values else pb.Feature()


def example(steps=None, **features):
    message = pb.SequenceExample(features={"feature": {key: _feature(each) for key, each in features.items()}})
    for key, sequence in (steps or {}).items():
        message.feature_lists.feature_list[key].feature.extend(map(_feature, sequence))
    return message.SerializeToString(deterministic=True)


def batch(*examples):
    return np.array(examples, object)
