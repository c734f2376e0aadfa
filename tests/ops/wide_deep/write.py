"""Train and export a tiny wide-and-deep Estimator, and note its answers. Needs TensorFlow 1.15 or 2.4.

python write.py FOLDER
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

v1, fc = tf.compat.v1, tf.feature_column
random = np.random.RandomState(0)


def example():
    """Any feature but the age may be missing, and the tags are as many as they like."""
    tags = random.choice(["red", "grün", "blue", "unheard of"], random.randint(4))
    features = {
        "age": {"float_list": {"value": [random.uniform(10, 80)]}},
        "label": {"int64_list": {"value": [random.randint(3)]}},
        "tags": {"bytes_list": {"value": [tag.encode() for tag in tags]}},
        "weights": {"float_list": {"value": random.uniform(0.5, 2, len(tags))}},
    }
    optional = {
        "city": {"bytes_list": {"value": [random.choice(["Oslo", "Lima", "Pune", "Accra"]).encode()]}},
        "hours": {"float_list": {"value": random.uniform(0, 1, 2)}},
        "job": {"bytes_list": {"value": [b"job%d" % random.randint(50)]}},
        "rooms": {"int64_list": {"value": [random.randint(6)]}},
        "zone": {"int64_list": {"value": [random.choice([7, 2**40, -3, 99])]}},
    }
    features.update({name: value for name, value in optional.items() if random.rand() < 0.8})
    features = {name: tf.train.Feature(**lists) for name, lists in features.items()}
    return tf.train.Example(features={"feature": features}).SerializeToString()


def columns(vocabulary):
    age = fc.numeric_column("age", normalizer_fn=lambda years: years / 50)
    decade = fc.bucketized_column(age, [0.4, 0.8, 1.2])
    city = fc.categorical_column_with_vocabulary_list("city", ["Oslo", "Lima", "Pune"])
    job = fc.categorical_column_with_hash_bucket("job", 11)
    rooms = fc.categorical_column_with_identity("rooms", 4, default_value=0)
    tags = fc.categorical_column_with_vocabulary_file("tags", vocabulary, num_oov_buckets=2)
    zone = fc.categorical_column_with_vocabulary_list("zone", [7, 2**40, -3], num_oov_buckets=1)
    wide = [decade, city, zone, fc.crossed_column([decade, city, "job"], 23), tags]
    deep = [
        age,
        fc.numeric_column("hours", [2], default_value=0.5),
        fc.indicator_column(rooms),
        fc.embedding_column(job, 3, max_norm=0.5),
        fc.embedding_column(fc.weighted_categorical_column(tags, "weights"), 2, combiner="sqrtn"),
    ]
    return wide, deep


def write(target, scratch):
    (scratch / "tags.txt").write_bytes("red\ngrün\nblue\n".encode())
    wide, deep = columns(str(scratch / "tags.txt"))
    spec = fc.make_parse_example_spec(wide + deep)

    def batch():
        features = v1.parse_example([example() for _ in range(64)], {**spec, "label": v1.FixedLenFeature([], tf.int64)})
        return features, features.pop("label")

    estimator = tf.estimator.DNNLinearCombinedClassifier(
        str(scratch / "run"), wide, dnn_feature_columns=deep, dnn_hidden_units=[4], n_classes=3
    )
    estimator.train(batch, steps=30)
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    shutil.copytree(estimator.export_saved_model(str(scratch / "export"), receiver).decode(), str(target))

    examples, arrays = [example() for _ in range(12)], {}
    with tf.Graph().as_default(), v1.Session() as session:
        signatures = v1.saved_model.load(session, ["serve"], str(target)).signature_def
        for name in ("predict", "serving_default"):
            (fed,) = signatures[name].inputs.values()
            fetches = {f"{name}/{key}": info.name for key, info in signatures[name].outputs.items()}
            arrays.update(session.run(fetches, {fed.name: examples}))
    arrays = {name: array.astype("S") if array.dtype == object else array for name, array in arrays.items()}
    np.savez_compressed(str(target / "answers.npz"), examples=[each.hex() for each in examples], **arrays)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(Path(sys.argv[1]), Path(folder))
