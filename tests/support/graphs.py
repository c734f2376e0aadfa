"""Make TensorFlow graphs and their answers from Python functions."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Traced:
    graph_def: bytes
    inputs: list[str]
    outputs: list[str]

    def load(self, folder, **options):
        import graphkiln

        (folder / "model.pb").write_bytes(self.graph_def)
        return graphkiln.load(folder / "model.pb", inputs=self.inputs, outputs=self.outputs, **options)

    def run(self, folder, arrays, **options):
        answers = self.load(folder, **options).run(dict(zip(self.inputs, arrays, strict=True)))
        return [answers[name] for name in self.outputs]


def trace(function, arrays, shapes=None):
    """The graph of `function` over placeholders like `arrays`, or of these `shapes`."""
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        placeholders = [
            tf.compat.v1.placeholder(tf.as_dtype(array.dtype), shapes[index] if shapes else array.shape, f"x{index}")
            for index, array in enumerate(arrays)
        ]
        results = tf.nest.flatten(function(*placeholders))
        outputs = [tf.identity(result, f"y{index}").op.name for index, result in enumerate(results)]
    return Traced(graph.as_graph_def().SerializeToString(), [each.op.name for each in placeholders], outputs)


def tensorflow_answers(traced, arrays):
    """From the very graph that graphkiln reads, with none of TensorFlow's own rewrites."""
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(traced.graph_def), name="")
    config = tf.compat.v1.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        feeds = {f"{name}:0": array for name, array in zip(traced.inputs, arrays, strict=True)}
        answers = session.run([f"{name}:0" for name in traced.outputs], feeds)
    return [np.asarray(each, object if isinstance(each, bytes) else None) for each in answers]
