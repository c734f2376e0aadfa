"""The files that the manual's commands name: tiny models with the inputs and outputs of the real ones."""

import shutil

import numpy as np
import tensorflow.compat.v1 as tf
from PIL import Image

from examples.training.shapes import draw
from tests.support.paths import EXAMPLES, SAVED_MODEL
from tests.support.sessions import save_checkpoint, session, weight

COLOURS = np.array([[220, 40, 40], [40, 220, 40], [40, 40, 220], [200, 200, 200]])


def write_all(folder):
    (folder / "examples").symlink_to(EXAMPLES)
    shutil.copytree(SAVED_MODEL, folder / "saved")
    np.save(folder / "pictures.npy", draw(np.random.RandomState(0), 80)[0])
    random = np.random.default_rng(0)
    tokens = {"Input-Token": random.integers(0, 30, (4, 25)), "Input-Segment": np.zeros((4, 25))}
    np.savez(folder / "tokens.npz", **{name: ids.astype(np.float32) for name, ids in tokens.items()})
    for name, count in (("photos", 64), ("street", 4)):
        (folder / name).mkdir()
        for number in range(count):
            pixels = COLOURS[number % 4] + random.integers(-30, 30, (16, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number:02}.jpg")
    for name, gain in (("model.pb", 1), ("broken.pb", 0)):
        with session() as opened:
            classifier(gain * tf.placeholder(tf.float32, [None, 299, 299, 3], "input"))
            (folder / name).write_bytes(opened.graph_def.SerializeToString())
    with session() as opened:
        pictures = tf.placeholder(tf.float32, [8, 299, 299, 3], "input")
        classifier(tf.nn.dropout(pictures * weight("gain", 3, low=0.5), rate=0.1))
        save_checkpoint(opened, folder / "training")
    for name, signature in {"bert/1": bert, "resnet": resnet, "yolo": yolo, "counter": counter}.items():
        with session(resource_variables=True) as opened:
            inputs, outputs = signature()
            opened.run(tf.global_variables_initializer())
            tf.saved_model.simple_save(opened, str(folder / name), inputs, outputs)


def classifier(pictures):
    """Its class is the picture's colour, so that 8 bits can pass."""
    kernel = np.float32(COLOURS.T / 127.5 - 1)[None, None]
    features = tf.reduce_mean(tf.nn.relu(tf.nn.conv2d(pictures, kernel, 16, "VALID")), [1, 2])
    return tf.nn.softmax(features @ (5 * np.eye(4, 601, dtype=np.float32)), name="out")


def bert():
    inputs = {name: tf.placeholder(tf.float32, [None, None], name) for name in ("Input-Token", "Input-Segment")}
    embedded = (tf.gather(weight(f"{name}/table", 30, 4), tf.cast(ids, tf.int32)) for name, ids in inputs.items())
    hidden = tf.add(*embedded, name="Embedding-Token-Segment/add")
    return inputs, {"probabilities": tf.nn.softmax(tf.reduce_mean(hidden, 1))}


def resnet():
    def pixels(file):
        return tf.image.resize(tf.image.decode_jpeg(file, 3), [224, 224]) / 127.5 - 1

    files = tf.placeholder(tf.string, [None])
    return {"image_bytes": files}, {"probabilities": classifier(tf.map_fn(pixels, files, tf.float32))}


def yolo():
    pictures = tf.placeholder(tf.float32, [None, None, None, 3])
    found = tf.reshape(tf.reduce_mean(pictures, [1, 2]) @ weight("head", 3, 2 * 6), [-1, 2, 6])
    boxes = found[:, :, None, :4] + np.float32([[[0, 0, 50, 50]], [[60, 60, 90, 90]]])
    outputs = tf.image.combined_non_max_suppression(boxes, tf.sigmoid(found[..., 4:]), 100, 100, clip_boxes=False)
    names = ("yolo_nms", "yolo_nms_1", "yolo_nms_2", "yolo_nms_3")
    return {"input_1": pictures}, dict(zip(names, outputs, strict=True))


def counter():
    step = tf.placeholder(tf.int32, [])
    return {"step": step}, {"count": tf.identity(tf.get_variable("count", initializer=0).assign_add(step))}
