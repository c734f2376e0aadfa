"""Random ops. Stateless ones give TensorFlow's very numbers; of the others, what always holds is compared."""

import numpy as np
import tensorflow as tf

from tests.ops.table import case

raw = tf.raw_ops
SEED, SHAPE = np.int32([7, -3]), [3, 3]
BOUNDS = [
    {"minval": np.array(low, dtype), "maxval": np.array(high, dtype)}
    for low, high, dtype in [(-5, 9, "int32"), (1, 2**40, "int64")]
]


def stateless(suffix, **source):
    def draw(kind, **options):
        return getattr(raw, f"Stateless{kind}{suffix}")(shape=SHAPE, **source, **options)

    return [
        [
            draw(kind, dtype=dtype)
            for kind in ("RandomNormal", "RandomUniform")
            for dtype in ("half", "float32", "double")
        ],
        [draw("RandomUniformInt", **bounds) for bounds in BOUNDS],
        [draw("RandomUniformFullInt", dtype=dtype) for dtype in ("int32", "uint64")],
    ]


def from_keys(seed):
    key, counter = raw.StatelessRandomGetKeyCounter(seed=seed)
    results = stateless("V2", key=key, counter=counter, alg=raw.StatelessRandomGetAlg())
    return [results, raw.StatelessRandomGetKeyCounterAlg(seed=tf.cast(seed, "int64") * 2**33)]


case("stateless-from-seeds", lambda seed: stateless("", seed=seed), SEED)
case("stateless-from-keys", from_keys, SEED)


def moments(x, mean, variance):
    """Whether 20,000 draws have about this mean and variance. Each margin is over ten standard errors."""
    found = tf.nn.moments(tf.cast(x, "float32"), [0])
    return [tf.abs(found[0] - mean) < 0.1 * variance**0.5, tf.abs(found[1] / variance - 1) < 0.2]


def draws(shape):
    uniform, truncated = tf.random.uniform(shape), tf.random.truncated_normal(shape)
    classes = tf.random.categorical(tf.math.log([[0.25, 0, 0.75]]), shape[0])[0]
    shuffled = tf.random.shuffle(places := tf.range(shape[0]))
    return [
        [moments(uniform, 0.5, 1 / 12), tf.reduce_all((uniform >= 0) & (uniform < 1))],
        [moments(truncated, 0, 0.774), tf.reduce_all(tf.abs(truncated) <= 2)],
        moments(uniform - tf.random.uniform(shape), 0, 1 / 6),  # two nodes that look alike draw apart
        moments(tf.random.normal(shape), 0, 1),
        moments(tf.random.uniform(shape, 2, 6, "int64"), 3.5, 1.25),
        moments(tf.random.gamma(shape, 4.0), 4, 4),
        moments(tf.random.poisson(shape, 3.0), 3, 3),
        moments(classes, 1.5, 0.75),
        [tf.reduce_all(tf.sort(shuffled) == places), tf.reduce_all(shuffled == places)],
    ]


case("random-draws", draws, np.int32([20_000]), free=False)
