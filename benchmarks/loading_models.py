"""Models of any size for `benchmarks.loading`, written by TensorFlow. Each of `FAMILIES` returns its count of nodes."""

import functools
import math

import numpy as np

from tests.support.sessions import save_checkpoint, session, weight

WIDTH = 8


def residual_block(x, draw, training=False):
    """`draw` makes a weight of a shape."""
    import tensorflow.compat.v1 as tf

    y = x
    for _ in range(2):
        y = tf.nn.conv2d(y, draw(3, 3, WIDTH, WIDTH), [1] * 4, "SAME")
        moving = [draw(WIDTH), draw(WIDTH)]
        y, *statistics = tf.nn.fused_batch_norm(
            y, draw(WIDTH), draw(WIDTH), *(() if training else moving), is_training=training
        )
        for variable, statistic in zip(moving, statistics, strict=True) if training else ():
            variable.assign_sub((variable - statistic) * 0.01)
        y = tf.nn.relu(y)
    return x + y


def random(*shape):
    return np.random.uniform(0.1, 1, shape).astype(np.float32)


def write_graph(path, function, shape):
    import tensorflow.compat.v1 as tf

    with session() as opened:
        tf.identity(function(tf.placeholder(tf.float32, shape, "x")), "y")
        graph_def = opened.graph.as_graph_def()
    path.write_bytes(tf.graph_util.extract_sub_graph(graph_def, ["y"]).SerializeToString())
    return len(graph_def.node)


def frozen_convolutions(path, blocks):
    def network(x):
        for _ in range(blocks):
            x = residual_block(x, random)
        return x

    return write_graph(path, network, [None, 16, 16, WIDTH])


def branches_and_loops(path, blocks):
    import tensorflow.compat.v1 as tf

    def block(x):
        y = tf.cond(tf.reduce_sum(x) > 0, lambda: x @ random(WIDTH, WIDTH), lambda: -x)
        return tf.while_loop(lambda z: tf.reduce_max(z) > 1, lambda z: z * 0.5, [y])

    def network(x):
        for _ in range(blocks):
            x = tf.nest.flatten(block(x))[0]
        return x

    return write_graph(path, network, [None, WIDTH])


def training_checkpoint(path, blocks):
    import tensorflow.compat.v1 as tf

    with session() as opened:
        x = tf.placeholder(tf.float32, [4, 16, 16, WIDTH], "x")
        names = iter(range(10 * blocks))
        for _ in range(blocks):
            x = residual_block(x, lambda *shape: weight(f"w{next(names)}", *shape, low=0.1), training=True)
        tf.identity(x, "y")
        path.mkdir()
        save_checkpoint(opened, path)
        return len(opened.graph.get_operations())


def saved_attention(path, blocks):
    """A function for each layer, with free sizes throughout, as Keras writes it."""
    import tensorflow as tf
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    @tf.function
    def layer(x, query, value):
        heads = tf.reshape(tf.tensordot(x, query, 1), [tf.shape(x)[0], tf.shape(x)[1], 2, WIDTH // 2])
        heads = tf.transpose(heads, [0, 2, 1, 3])
        mixed = tf.nn.softmax(tf.matmul(heads, heads, transpose_b=True)) @ heads
        x += tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), tf.shape(x)) @ value
        mean, variance = tf.nn.moments(x, -1, keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-6)

    @tf.function(input_signature=[tf.TensorSpec([None, None, WIDTH])])
    def serve(x):
        for query, value in model.layers:
            x = layer(x, tf.convert_to_tensor(query), tf.convert_to_tensor(value))
        return x

    model = tf.Module()
    model.layers = [[tf.Variable(random(WIDTH, WIDTH)) for _ in range(2)] for _ in range(blocks)]
    tf.saved_model.save(model, str(path), serve, tf.saved_model.SaveOptions(experimental_custom_gradients=False))
    functions = SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def.library.function
    return blocks * max(len(each.node_def) for each in functions if "_layer_" in each.signature.name)


FAMILIES = {
    each.__name__.replace("_", " "): each
    for each in (frozen_convolutions, saved_attention, branches_and_loops, training_checkpoint)
}


def embedding(gigabytes):
    import tensorflow as tf

    rows = round(gigabytes * 1e9 / 4096)
    return [[rows, 1024]], np.array([0, rows // 2, rows - 1]), lambda ids, table: tf.gather(table, ids)


def dense_layers(gigabytes):
    return [[2048, 2048]] * round(gigabytes * 1e9 / 2**24), random(2, 2048), lambda x, matrix: x @ matrix / 1024


def convolutions(gigabytes):
    import tensorflow as tf

    shapes = [[3, 3, 1024, 1024]] * round(gigabytes * 1e9 / (9 * 2**22))
    return shapes, random(1, 2, 2, 1024), lambda x, kernel: tf.nn.conv2d(x, kernel, 1, "SAME") * (1 / 2048)


HEAVY = (embedding, dense_layers, convolutions)
"""Each gives the shapes of its weights, an input, and the layer that applies one weight."""


def write_heavy(path, kind, gigabytes):
    """Returns the size of the weights in bytes, an input, and TensorFlow's answer."""
    import tensorflow as tf

    shapes, x, layer = kind(gigabytes)
    model = tf.Module()
    model.weights = [tf.Variable(tf.random.uniform(shape)) for shape in shapes]

    @tf.function(input_signature=[tf.TensorSpec([None, *x.shape[1:]], x.dtype)])
    def serve(x):
        return {"y": functools.reduce(layer, model.weights, x)}

    tf.saved_model.save(model, str(path), serve)
    return 4 * sum(map(math.prod, shapes)), x, serve(x)["y"].numpy()
