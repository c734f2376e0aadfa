"""The task that both example models learn: name the shape in a noisy 8x8 picture. Runs on Python 3.7 and later."""

import json
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).resolve().parents[1]
LABELS = ["square", "plus", "cross", "triangle"]
SIDE = 8
STEPS = 1500
BATCH = 64


def outline(label, size):
    row, column = np.indices((size, size))
    last, middle = size - 1, size // 2
    strokes = {
        "square": [row == 0, row == last, column == 0, column == last],
        "plus": [row == middle, column == middle],
        "cross": [row == column, row == last - column],
        "triangle": [column == 0, row == last, row == column],
    }
    return np.any(strokes[label], axis=0)


def draw(random, count):
    """Pictures of shapes of any size, place and brightness, and the index of each one's label."""
    classes = random.randint(len(LABELS), size=count)
    pictures = random.normal(0, random.uniform(0, 0.25, (count, 1, 1)), (count, SIDE, SIDE))
    for picture, index in zip(pictures, classes):  # noqa: B905 (Python 3.7 has no `strict`)
        size = random.randint(4, SIDE + 1)
        top, left = random.randint(SIDE - size + 1, size=2)
        picture[top : top + size, left : left + size] += random.uniform(0.5, 1) * outline(LABELS[index], size)
    return pictures.astype(np.float32), classes


def training_batches():
    random = np.random.RandomState(0)
    return (draw(random, BATCH) for _ in range(STEPS))


def record_answers(model_name, predict):
    """Print the accuracy on fresh pictures, and keep TensorFlow's answers for a few of them."""
    pictures, classes = draw(np.random.RandomState(1), 2000)
    print(f"{model_name}: accuracy {np.mean(predict(pictures).argmax(axis=1) == classes):.1%}")

    request = json.loads((EXAMPLES / "request.json").read_text())
    kept = np.concatenate([np.float32(request["inputs"][0]["data"]), pictures[:7]])
    np.savez(EXAMPLES / "answers" / f"{model_name}.npz", picture=kept, probabilities=predict(kept))
