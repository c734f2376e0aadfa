"""Train `shapes_tf2` with TensorFlow 2, and save it as a SavedModel."""

import shapes
import tensorflow as tf

MODEL = shapes.EXAMPLES / "models/shapes_tf2"


class Network(tf.Module):
    def __init__(self):
        kernel_shapes = [(3, 3, 1, 16), (3, 3, 16, 32), (32, len(shapes.LABELS))]
        self.kernels = [tf.Variable(tf.random.normal(shape, stddev=0.1)) for shape in kernel_shapes]
        self.biases = [tf.Variable(tf.zeros(shape[-1])) for shape in kernel_shapes]

    def logits(self, pictures):
        features = tf.reshape(pictures, [-1, shapes.SIDE, shapes.SIDE, 1])
        for kernel, bias in zip(self.kernels[:-1], self.biases[:-1], strict=True):
            features = tf.nn.bias_add(tf.nn.conv2d(features, kernel, 1, "SAME"), bias)
            features = tf.nn.max_pool2d(tf.nn.relu(features), 2, 2, "VALID")
        return tf.nn.bias_add(tf.reduce_mean(features, [1, 2]) @ self.kernels[-1], self.biases[-1])

    @tf.function(input_signature=[tf.TensorSpec([None, shapes.SIDE, shapes.SIDE], name="picture")])
    def classify(self, picture):
        return {"probabilities": tf.nn.softmax(self.logits(picture))}


def main():
    tf.random.set_seed(0)
    network = Network()
    optimizer = tf.keras.optimizers.Adam(0.005)

    @tf.function
    def step(pictures, classes):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(classes, network.logits(pictures)))
        optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)

    for pictures, classes in shapes.training_batches():
        step(pictures, classes)
    shapes.record_answers(MODEL.name, lambda pictures: network.classify(pictures)["probabilities"].numpy())
    tf.saved_model.save(network, str(MODEL / "1/model.savedmodel"), signatures=network.classify)


if __name__ == "__main__":
    main()
