"""Train `shapes_tf1` with TensorFlow 1.15, and freeze it to a GraphDef."""

import shapes
import tensorflow as tf

MODEL = shapes.EXAMPLES / "models/shapes_tf1"


def network(pictures, training):
    with tf.variable_scope("network", reuse=tf.AUTO_REUSE):
        features = tf.reshape(pictures, [-1, shapes.SIDE, shapes.SIDE, 1])
        for layer, channels in enumerate([16, 32]):
            features = tf.layers.conv2d(features, channels, 3, padding="same", use_bias=False, name=f"conv{layer}")
            features = tf.layers.batch_normalization(features, momentum=0.9, training=training, name=f"norm{layer}")
            features = tf.layers.max_pooling2d(tf.nn.relu(features), 2, 2)
        return tf.layers.dense(tf.reduce_mean(features, [1, 2]), len(shapes.LABELS), name="logits")


def main():
    tf.set_random_seed(0)
    pictures = tf.placeholder(tf.float32, [None, shapes.SIDE, shapes.SIDE], name="picture")
    classes = tf.placeholder(tf.int64, [None])
    loss = tf.losses.sparse_softmax_cross_entropy(classes, network(pictures, training=True))
    step = [tf.train.AdamOptimizer(0.003).minimize(loss), tf.get_collection(tf.GraphKeys.UPDATE_OPS)]
    probabilities = tf.nn.softmax(network(pictures, training=False), name="probabilities")

    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for batch, labels in shapes.training_batches():
            session.run(step, {pictures: batch, classes: labels})
        shapes.record_answers(MODEL.name, lambda batch: session.run(probabilities, {pictures: batch}))
        frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["probabilities"])

    (MODEL / "1/model.graphdef").write_bytes(frozen.SerializeToString())
    (MODEL / "labels.txt").write_text("\n".join(shapes.LABELS) + "\n")


if __name__ == "__main__":
    main()
