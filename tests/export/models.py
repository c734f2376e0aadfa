"""Small models with the parts that exports treat apart."""

import numpy as np
import onnx
import onnxruntime

from tests.support.graphs import trace


def written(folder, function, arrays, shapes=None):
    """Gives keywords for `export`, and the traced graph."""
    traced = trace(function, arrays, shapes or [(None, *each.shape[1:]) for each in arrays])
    (folder / "model.pb").write_bytes(traced.graph_def)
    return {"path": folder / "model.pb", "inputs": traced.inputs, "outputs": traced.outputs}, traced


def weights(*shape):
    return np.random.default_rng(shape).normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)


def pictures(count):
    return np.random.default_rng(0).uniform(-1, 1, (count, 8, 8, 3)).astype(np.float32)


def tokens(count):
    return np.random.default_rng(0).integers(0, 50, (count, 6)).astype(np.int32)


def convolutional(x):
    import tensorflow as tf

    x = tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 3, 16), 1, "SAME")), 2, 2, "SAME")
    x = tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 16, 16), 1, "SAME") + x)
    return tf.reshape(x, [-1, 256]) @ weights(256, 10)


def transformer(ids):
    import tensorflow as tf

    x = tf.gather(weights(50, 32) * 7, ids) + weights(1, 6, 32)
    heads = tf.transpose(tf.reshape(x @ weights(32, 96), [-1, 6, 3, 2, 16]), [2, 0, 3, 1, 4])
    mixed = tf.nn.softmax(tf.matmul(heads[0], heads[1], transpose_b=True) / 4) @ heads[2]
    x += tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, 6, 32]) @ weights(32, 32)
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return tf.nn.gelu((x - mean) * tf.math.rsqrt(variance + 1e-6) @ weights(32, 16))


def detector(x):
    import tensorflow as tf

    x = tf.reshape(tf.nn.conv2d(x, weights(4, 4, 3, 6), 4, "SAME"), [-1, 4, 6])
    corners = np.float32([[0, 0, 0.3, 0.3], [0, 0.6, 0.3, 0.9], [0.6, 0, 0.9, 0.3], [0.6, 0.6, 0.9, 0.9]])
    boxes = tf.sigmoid(x[..., :4]) / 20 + corners
    return tf.image.combined_non_max_suppression(boxes[:, :, None], tf.sigmoid(x[..., 4:]), 4, 8, 0.5, 0.05)


def in_onnx_runtime(path, inputs):
    """As any program would run it, once ONNX's own checker has passed it."""
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


FAMILIES = [(convolutional, pictures), (transformer, tokens), (detector, pictures)]
