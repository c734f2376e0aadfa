"""What `auto` chooses for trained models, and how that plan does on samples which the build never saw.

    python -m benchmarks.precision_trained WORK --photos FOLDER... --sentences NEGATIVE.txt POSITIVE.txt

Two thirds of the samples go to the build, which calibrates on half of those. The last third is kept back.
It needs TensorFlow, huggingface_hub, safetensors and tokenizers 1. docs/precision.md says where to get samples.
"""

import argparse
import io
import logging
import random
from pathlib import Path

import numpy as np
from PIL import Image

import graphkiln
from benchmarks.precision_models import save_distilbert, save_resnet
from graphkiln.samples.pictures import Pictures
from graphkiln.signature import TensorSpec


def photographs(folders):
    """Each on a white square, since they may be cut out."""
    pictures = Pictures({"image": TensorSpec(np.dtype(np.float32), (None, 224, 224, 3))}, {}, "torch")
    for path in sorted(path for folder in folders for path in folder.rglob("*.[jp][pn]g")):
        if "cartoon" not in path.parts:
            image = Image.open(path).convert("RGBA")
            square, stream = Image.new("RGB", (max(image.size),) * 2, "white"), io.BytesIO()
            square.paste(image, [(square.width - side) // 2 for side in image.size], image)
            square.save(stream, "BMP")
            yield next(pictures.calls([(str(path), stream.getvalue())])), None


def sentences(files):
    """Padded to a multiple of 16 tokens."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("distilbert/distilbert-base-uncased").compile()
    for label, file in enumerate(files):
        for line in file.read_text(errors="replace").splitlines():
            ids = np.int32([tokenizer.encode(line).ids])
            ids = np.pad(ids, [(0, 0), (0, -ids.size % 16)])
            yield {"ids": ids, "mask": np.int32(ids > 0)}, label


def measure(model, samples, options):
    samples = random.Random(0).sample(samples, min(len(samples), options.most))
    (calls, labels), (unseen, unseen_labels) = (zip(*part, strict=True) for part in _split(samples))
    labels = None if labels[0] is None else labels
    engine = graphkiln.build(model, samples=calls, labels=labels, device=options.device, target=options.target)
    engine.save(model.with_suffix(".engine"))
    print(f"\n{model.name}\n{engine.report}")

    exact = graphkiln.load(model, device="cpu", precision="fp32")
    got, want = (np.concatenate([each.run(call)["probabilities"] for call in unseen]) for each in (engine, exact))
    agrees, (second, best) = got.argmax(1) == want.argmax(1), np.sort(want)[:, -2:].T
    confident = best >= 2 * second
    print(f"Kept back  top-1 agrees with FP32 on {agrees.sum()} of {len(agrees)}", end="")
    print(f", and on {agrees[confident].sum()} of the {confident.sum()} where that is confident")
    if labels:
        accuracies = [np.mean(each.argmax(1) == unseen_labels) for each in (got, want)]
        print("           accuracy {:.1%}, against {:.1%} in FP32".format(*accuracies))


def _split(samples):
    return samples[: len(samples) * 2 // 3], samples[len(samples) * 2 // 3 :]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the models and their engines")
    parser.add_argument("--photos", type=Path, nargs="+")
    parser.add_argument("--sentences", type=Path, nargs=2, help="one to a line")
    parser.add_argument("--most", type=int, default=900, help="samples for each model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--target")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("graphkiln").setLevel(logging.INFO)
    if options.photos:
        measure(save_resnet(options.work / "resnet-50"), list(photographs(options.photos)), options)
    if options.sentences:
        measure(save_distilbert(options.work / "distilbert"), list(sentences(options.sentences)), options)


if __name__ == "__main__":
    main()
