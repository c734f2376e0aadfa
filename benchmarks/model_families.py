"""Export full-size models with TensorFlow, and compare graphkiln's answers with those of the export.

    python benchmarks/model_families.py [--device cpu|cuda] [NAME...]

A name is one of `keras.applications`, or a Hugging Face model that has a TensorFlow class. The second kind needs
`pip install "transformers<5" tf-keras`, and downloads the model's configuration and tokenizer. Weights are random.
"""

import argparse
import os
import sys
import tempfile

import numpy as np

import graphkiln

DEFAULTS = ["EfficientNetB0", "MobileNetV3Small", "MobileNetV3Large", "google-bert/bert-base-uncased"]
TOLERANCE = 1e-3  # as a share of an output's largest value
SENTENCES = ["A kiln fires clay.", "Two sentences of different lengths need padding, and so a mask as well."]


def export_keras(name, folder):
    """One pass in training mode sets its batch norms, or its answers would fade to nothing."""
    import keras

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    shape = [4, *(size or 224 for size in model.input_shape[1:])]
    pictures = np.random.default_rng(0).uniform(0, 255, shape).astype(np.float32)
    pictures *= np.linspace(0.2, 1, 4, dtype=np.float32).reshape(-1, 1, 1, 1)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(pictures, training=True)
    model.export(folder, verbose=False)
    return [[pictures[:1]], [pictures[1:]]]


def export_transformer(name, folder):
    import transformers

    transformers.set_seed(0)
    model = transformers.TFAutoModel.from_config(transformers.AutoConfig.from_pretrained(name))
    model.build_in_name_scope()
    model.save_pretrained(folder, saved_model=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = (tokenizer(texts, padding=True, return_tensors="np") for texts in (SENTENCES[:1], SENTENCES))
    return [{key: array.astype(np.int32) for key, array in batch.items()} for batch in batches]


def largest_error(name, device):
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as folder:
        samples = (export_transformer if "/" in name else export_keras)(name, folder)
        folder += "/saved_model/1" if "/" in name else ""
        engine, saved = graphkiln.load(folder, device=device, precision="fp32"), tf.saved_model.load(folder)
        errors = []
        for sample in samples:
            inputs = sample if isinstance(sample, dict) else dict(zip(engine.inputs, sample, strict=True))
            answers = engine.run(inputs)
            for key, wanted in saved.signatures["serving_default"](**inputs).items():
                errors.append(np.abs(answers[key] - wanted.numpy()).max() / np.abs(wanted).max())
    return np.max(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=DEFAULTS)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    all_right = True
    for name in arguments.names:
        error = largest_error(name, arguments.device)
        all_right &= bool(error < TOLERANCE)
        print(f"{name}: off by at most {error:.1e} of the largest value", flush=True)
    return not all_right


if __name__ == "__main__":
    sys.exit(main())
