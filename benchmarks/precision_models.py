"""Trained weights from Hugging Face, saved as TensorFlow models."""

from pathlib import Path

import numpy as np

RESNET = "microsoft/resnet-50"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def _weights(repository):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(repository, "model.safetensors"))


def _save(folder, network, **specs):
    import tensorflow.compat.v1 as tf

    if not (Path(folder) / "saved_model.pb").exists():
        with tf.Graph().as_default(), tf.Session() as session:
            inputs = {name: tf.placeholder(*spec, name) for name, spec in specs.items()}
            outputs = {"probabilities": tf.nn.softmax(network(tf, **inputs))}
            tf.saved_model.simple_save(session, str(folder), inputs, outputs)
    return folder


def save_resnet(folder):
    def network(tf, image):
        weights = _weights(RESNET)

        def layer(x, name, stride=1):
            kernel = weights[f"resnet.{name}.convolution.weight"].transpose(2, 3, 1, 0)
            keys = ("weight", "bias", "running_mean", "running_var")
            with tf.name_scope(name):
                x = tf.nn.conv2d(x, kernel, [1, stride, stride, 1], [[0, 0], *[[len(kernel) // 2] * 2] * 2, [0, 0]])
                norm = (weights[f"resnet.{name}.normalization.{key}"] for key in keys)
                return tf.nn.fused_batch_norm(x, *norm, epsilon=1.001e-5, is_training=False)[0]

        x = tf.nn.relu(layer(image, "embedder.embedder", 2))
        x = tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 1], [1, 1], [0, 0]])
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                name, stride = f"encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1
                skip = x if block else layer(x, f"{name}.shortcut", stride)
                x = tf.nn.relu(layer(tf.nn.relu(layer(x, f"{name}.layer.0")), f"{name}.layer.1", stride))
                x = tf.nn.relu(layer(x, f"{name}.layer.2") + skip)
        return tf.reduce_mean(x, [1, 2]) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]

    return _save(folder, network, image=(np.float32, [None, 224, 224, 3]))


def save_distilbert(folder):
    def network(tf, ids, mask):
        weights = {name.removeprefix("distilbert."): array for name, array in _weights(DISTILBERT).items()}

        def dense(x, name):
            return tf.matmul(x, weights[f"{name}.weight"].T, name=name) + weights[f"{name}.bias"]

        def norm(x, name):
            with tf.name_scope(name):
                mean, variance = tf.nn.moments(x, [-1], keepdims=True)
                return (x - mean) * tf.rsqrt(variance + 1e-12) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

        batch, length = tf.unstack(tf.shape(ids))
        x = tf.gather(weights["embeddings.word_embeddings.weight"], ids)
        x = norm(x + tf.constant(weights["embeddings.position_embeddings.weight"])[:length], "embeddings.LayerNorm")
        hidden = (1 - tf.cast(mask, tf.float32))[:, None, None] * -1e12
        for name in (f"transformer.layer.{number}" for number in range(6)):
            parts = (dense(x, f"{name}.attention.{part}_lin") for part in "qkv")
            q, k, v = (tf.transpose(tf.reshape(each, [batch, length, 12, 64]), [0, 2, 1, 3]) for each in parts)
            mixed = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 8 + hidden) @ v
            mixed = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [batch, length, 768])
            x = norm(x + dense(mixed, f"{name}.attention.out_lin"), f"{name}.sa_layer_norm")
            wide = dense(x, f"{name}.ffn.lin1")
            wide = 0.5 * wide * (1 + tf.math.erf(wide / 2**0.5))
            x = norm(x + dense(wide, f"{name}.ffn.lin2"), f"{name}.output_layer_norm")
        return dense(tf.nn.relu(dense(x[:, 0], "pre_classifier")), "classifier")

    return _save(folder, network, ids=(np.int32, [None, None]), mask=(np.int32, [None, None]))
