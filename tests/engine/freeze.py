"""Write engines and a calibration in the present format, with TensorFlow's answers: `python -m tests.engine.freeze`.

Run it once for each new format version. What it wrote for an earlier one is never written again.
"""

import tempfile
from pathlib import Path

import numpy as np

import graphkiln
from graphkiln.engine.file import FORMAT_VERSION
from graphkiln.samples.arrays import write_arrays
from tests.support.nets import images, towers

FROZEN = Path(__file__).parent / "frozen"


def save_table_and_loop(folder):
    import tensorflow as tf

    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["one", "three"], [1, 3]), 0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "words"), tf.TensorSpec([None, 2], tf.float32, "x")])
    def turned(words, x):
        counts = module.table.lookup(tf.strings.lower(words))
        for step in tf.range(tf.reduce_max(counts)):
            x = tf.where((step < counts)[:, None], tf.tanh(x @ tf.constant([[0.6, -0.8], [0.8, 0.6]])), x)
        return {"y": x, "counts": counts}

    tf.saved_model.save(module, folder, turned)
    inputs = {"words": np.array([b"One", b"three", b"none"]), "x": np.float32([[1, 0], [0.5, -1], [2, 3]])}
    return inputs, {name: each.numpy() for name, each in turned(**inputs).items()}


def main():
    from tests.support.graphs import Traced, tensorflow_answers

    folder = FROZEN / f"v{FORMAT_VERSION}"
    folder.mkdir(parents=True)

    def keep(name, engine, inputs, outputs):
        engine.save(folder / f"{name}.engine")
        sides = {"in": inputs, "out": outputs}
        write_arrays(
            folder / f"{name}.npz", {f"{side}/{key}": each[key] for side, each in sides.items() for key in each}
        )

    model, inputs = towers(folder / "towers.pb"), {"image": images(3, seed=1)}
    [answer] = tensorflow_answers(Traced(model["path"].read_bytes(), ["image"], ["y"]), [inputs["image"]])
    keep("fp32", graphkiln.build(**model, device="cpu", precision="fp32"), inputs, {"y": answer})
    keep("fp16", graphkiln.build(**model, device="cpu", precision="fp16"), inputs, {"y": answer})
    options = {"device": "cpu", "precision": "int8", "samples": images(64)}
    int8 = graphkiln.build(**model, **options)
    int8.calibration.save(folder / "towers.calibration.json")
    keep("int8", int8, inputs, {"y": answer})
    for_gpu = graphkiln.build(**model, **options, target="cuda")
    keep("int8_for_gpu", for_gpu, inputs, {"y": answer})
    with tempfile.TemporaryDirectory() as source:
        inputs, outputs = save_table_and_loop(source)
        keep("table_and_loop", graphkiln.build(source, device="cpu", samples=inputs), inputs, outputs)


if __name__ == "__main__":
    main()
