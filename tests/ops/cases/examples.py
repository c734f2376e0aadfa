"""tf.Example and tf.SequenceExample, through each of the six ops."""

import numpy as np
import tensorflow as tf

from tests.ops.table import case
from tests.support.examples import batch, example

raw, io = tf.raw_ops, tf.io

EXAMPLES = batch(
    example(
        id=[2**62], size=[1.5, np.nan], words=[b"a\0", b"\xff"], pairs=[1, 2, 3, -4], other=[1.0], phrase=[b"p", b"q"]
    ),
    example(id=[-1], size=None, words=bytes, label=[b"x"]),
    example(id=[0], words=[b"old"], pairs=[5, 6]) + example(words=[b"", b"new", b"c"]),  # the later one counts
)
FEATURES = {
    "id": io.FixedLenFeature([], tf.int64),
    "size": io.FixedLenFeature([1, 2], tf.float32, [[7, 8]]),
    "label": io.FixedLenFeature([], tf.string, "none"),
    "pairs": io.FixedLenSequenceFeature([2], tf.int64, allow_missing=True, default_value=9),
    "words": io.VarLenFeature(tf.string),
    "absent": io.VarLenFeature(tf.float32),
    "ragged": io.RaggedFeature(tf.string, "phrase", row_splits_dtype=tf.int32),
}


def flat(parsed):
    return tf.nest.flatten(parsed, expand_composites=True)


case(
    "examples",
    lambda x: flat([io.parse_example(each, FEATURES) for each in (x, x[:0], x[0], x[1])]),
    EXAMPLES,
)
OLD = {"sparse_types": [tf.string], "dense_shapes": [[], [None, 2]]}


def defaults():
    return [tf.constant([], tf.int64), tf.constant(9, tf.int64)]


case(
    "examples-old-ops",
    lambda x: [
        raw.ParseExample(
            serialized=x, names=[], sparse_keys=["words"], dense_keys=["id", "pairs"], dense_defaults=defaults(), **OLD
        ),
        raw.ParseSingleExample(
            serialized=x[0],
            num_sparse=1,
            sparse_keys=["words"],
            dense_keys=["id", "pairs"],
            dense_defaults=defaults(),
            **OLD,
        ),
    ],
    EXAMPLES,
)

SEQUENCES = batch(
    example({"points": [[1.0, 2.0], [3.0, 4.0]], "tags": [[b"a"], bytes, [b"b", b"c"]]}, id=[1], words=[b"w"]),
    example({"points": [[5.0, 6.0]], "names": [[b"n"], [b"m"]], "runs": [[1, 2], int, [3]]}, id=[2]),
    example({"points": [], "tags": [None, [b"d"]]}, id=[3], label=[b"x"]),
)
CONTEXT = {key: FEATURES[key] for key in ("id", "label", "words", "ragged")}
STEPS = {
    "points": io.FixedLenSequenceFeature([2], tf.float32),
    "names": io.FixedLenSequenceFeature([], tf.string, allow_missing=True),
    "tags": io.VarLenFeature(tf.string),
    "ragged_steps": io.RaggedFeature(tf.int64, "runs"),
}
case(
    "sequence-examples",
    lambda x: flat(
        [io.parse_sequence_example(x, CONTEXT, STEPS), io.parse_single_sequence_example(x[0], CONTEXT, STEPS)]
    ),
    SEQUENCES,
)
KEYS = {
    "context_sparse_keys": ["words"],
    "context_dense_keys": ["id"],
    "feature_list_sparse_keys": ["tags"],
    "feature_list_dense_keys": ["points", "names"],
    "feature_list_dense_missing_assumed_empty": ["names"],
    "context_sparse_types": [tf.string],
    "context_dense_shapes": [[]],
    "feature_list_sparse_types": [tf.string],
    "feature_list_dense_types": [tf.float32, tf.string],
    "feature_list_dense_shapes": [[2], []],
}
COUNTS = {"Ncontext_sparse": 1, "Ncontext_dense": 1, "Nfeature_list_sparse": 1, "Nfeature_list_dense": 2}
case(
    "sequence-examples-old-ops",
    lambda x: [
        raw.ParseSequenceExample(serialized=x, debug_name=[], context_dense_defaults=defaults()[:1], **KEYS, **COUNTS),
        raw.ParseSingleSequenceExample(serialized=x[0], debug_name="", context_dense_defaults=defaults()[:1], **KEYS),
    ],
    SEQUENCES,
)
