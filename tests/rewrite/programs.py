"""Random small graphs. A seed gives the same graph whichever of its sizes are free."""

import contextlib
import random
from dataclasses import dataclass

import tensorflow as tf

from tests.ops.table import floats, ints

_STEPS = 10
_LARGEST = 1500  # elements


@dataclass
class Draw:
    """One step's choices. `shape` is what its first operand has in this run, which the graph may not state."""

    seed: int
    shape: list[int]

    def __post_init__(self):
        self._random = random.Random(self.seed)

    def __call__(self, *options):
        return self._random.choice(options)

    def between(self, low, high):
        return self._random.randint(low, high)

    def axis(self):
        return self.between(-len(self.shape), len(self.shape) - 1)

    def some_axes(self):
        axes = self._random.sample(range(len(self.shape)), self.between(1, len(self.shape)))
        return [axis - self(0, len(self.shape)) for axis in axes]

    def order(self):
        return self._random.sample(range(len(self.shape)), len(self.shape))

    def weights(self, *shape, low=-1.0):
        return floats(*shape, low=low, high=1.0, seed=self.between(0, 999))

    def broadcastable(self, low=-1.0):
        """Most often one number for each channel, which is what rewrites fold."""
        anywhere = [self(1, size) for size in self.shape[self.between(0, len(self.shape)) :]]
        return self.weights(*self([], self.shape[-1:], self.shape[-1:], anywhere), low=low)


def convolution(x, y, draw):
    kernel = draw.weights(draw(1, 2, 3), draw(1, 3), draw.shape[3], draw(1, 3, 8, 16)) / draw.shape[3] ** 0.5
    stride, dilation = draw((1, 1), (1, 1), (2, 1), ([1, 3], 1), (1, 2), (1, [2, 3]))
    spelling = draw(tf.nn.conv2d, tf.nn.convolution)  # the second spells a dilation with SpaceToBatchND
    return spelling(x, kernel, strides=stride, padding=draw("SAME", "SAME", "VALID"), dilations=dilation)


def depthwise(x, y, draw):
    stride = draw(1, 2)
    return tf.nn.depthwise_conv2d(x, draw.weights(3, 3, draw.shape[3], draw(1, 2)), [1, stride, stride, 1], "SAME")


def transposed_convolution(x, y, draw):
    size, short, sizes = draw(2, 3, 4), draw(0, 1), tf.shape(x)
    shape = [sizes[0], sizes[1] * 2 - short, sizes[2] * 2, 3]
    return tf.nn.conv2d_transpose(x, draw.weights(size, size, 3, draw.shape[3]), shape, 2)


def pool(x, y, draw):
    return draw(tf.nn.max_pool2d, tf.nn.avg_pool2d)(x, draw(2, 3), draw(1, 2, 3), draw("SAME", "VALID"))


def batch_norm(x, y, draw):
    scale, offset, mean, variance = (draw.weights(draw.shape[3], low=low) for low in (-1, -1, -1, 0.3))
    return tf.compat.v1.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0]


def resize(x, y, draw):
    size = draw(tf.shape(x)[1:3] * 2, tf.shape(y)[1:3], [draw.between(1, 7), draw.between(1, 7)])
    function = draw(tf.compat.v1.image.resize_bilinear, tf.compat.v1.image.resize_nearest_neighbor)
    return function(x, size, **draw({}, {"align_corners": True}, {"half_pixel_centers": True}))


def pad_space(x, y, draw):
    return tf.pad(x, [[0, 0], *([draw(0, 1), draw(0, 1, 2)] for _ in range(2)), [0, 0]], constant_values=draw(0, 0, 1))


def shuffle_pixels(x, y, draw):
    return draw(tf.nn.depth_to_space, tf.nn.space_to_depth)(x, 2)


def activation(x, y, draw):
    return draw(tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu, tf.nn.silu, tf.nn.gelu, tf.sigmoid, tf.tanh)(x)


def affine(x, y, draw):
    constant, divisor = draw.broadcastable(), draw.broadcastable(low=0.3)
    return draw(x + constant, x - constant, constant - x, x * constant, constant * x, x / divisor)


def dense(x, y, draw):
    product = tf.matmul(x, draw.weights(draw.shape[-1], width := draw(1, 4, 7)) / draw.shape[-1] ** 0.5)
    return draw(product, product + draw.weights(width))


def attention(x, y, draw):
    return tf.nn.softmax(tf.matmul(tf.tanh(x), tf.tanh(y), transpose_b=True) * 0.5) @ y


def layer_norm(x, y, draw):
    mean, variance = tf.nn.moments(x, [draw(-1, draw.axis())], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, draw.broadcastable(), draw.broadcastable(), 0.1)


def average(x, y, draw):
    return tf.reduce_mean(x, draw.some_axes(), keepdims=draw(False, True, True))


def combine(x, y, draw):
    return draw(tf.add, tf.add, tf.multiply, tf.maximum, tf.minimum, lambda x, y: tf.where(x > 3 * y, x, 3 * y))(x, y)


def reduce(x, y, draw):
    return draw(tf.reduce_sum, tf.reduce_max, tf.reduce_min)(x, draw.some_axes(), keepdims=draw(False, True))


def concat(x, y, draw):
    return tf.concat([x, y], draw(-1, draw.axis()))


def split(x, y, draw):
    return tf.split(x, draw(2, [1, -1]), draw(-1, draw.axis()))[draw(0, 1)]


def window(x, y, draw):
    def bound():
        return draw(None, None, draw.between(-4, 4))

    return x[tuple(draw(slice(None), slice(bound(), bound(), draw(1, 1, 2, -1, -2))) for _ in draw.shape)]


def pad(x, y, draw):
    mode = draw("CONSTANT", "CONSTANT", "REFLECT", "SYMMETRIC")
    return tf.pad(x, [[draw(0, 0, 1), draw(0, 0, 1)] if size > 1 else [0, 0] for size in draw.shape], mode)


def transpose(x, y, draw):
    return tf.transpose(x, draw.order())


def index(x, y, draw):
    before, after = ([draw(slice(None), None, 0, -1, slice(1, None)) for _ in range(draw(0, 1, 2))] for _ in range(2))
    return x[(*before, ..., *after)]


def reshape(x, y, draw):
    sizes, cut = tf.shape(x), draw.between(0, len(draw.shape))
    before, after = sizes[:cut], sizes[cut:]
    parts = draw([before, [-1]], [[-1], after], [after, before], [[tf.reduce_prod(before)], [1], after])
    return tf.reshape(x, tf.concat(parts, 0))


def gather(x, y, draw):
    axis = draw.axis()
    return tf.gather(x, ints(*draw([], [3], [2, 2]), low=0, high=draw.shape[axis], seed=draw.seed), axis=axis)


def repeat(x, y, draw):
    return draw(tf.tile(x, [draw(1, 1, 2) for _ in draw.shape]), tf.stack([x, x * 2], draw.axis()))


def scan(x, y, draw):
    return tf.cumsum(x, draw.axis(), draw(False, True), draw(False, True))


def divide_integers(x, y, draw):
    return draw(tf.math.floordiv, tf.math.floormod, tf.truncatediv)(x, draw(3, -4, y * 2 + 1))


def use_sizes(x, y, draw):
    size = tf.shape(x, x.dtype)[draw.axis()]
    return x * (size - draw(0, 1, 5)) + tf.range(tf.shape(x, x.dtype)[-1])


def rank_elements(x, y, draw):
    return tf.cast(draw(tf.argmax(x, draw.axis()), tf.argsort(x, stable=True)), x.dtype)


_SHAPING = [combine, concat, pad, reduce, split, transpose, window]
_RESHAPING = [gather, index, repeat, reshape, scan]
_LAYERS = [batch_norm, depthwise, pad_space, pool, resize, shuffle_pixels, transposed_convolution]
FAMILIES = {
    "pictures": ([*[convolution, affine, activation, combine] * 3, *_LAYERS * 2, *_SHAPING, average], floats, 4),
    "sequences": (
        [*[dense, affine, activation] * 2, attention, average, layer_norm, *_SHAPING, *_RESHAPING],
        floats,
        3,
    ),
    "integers": ([divide_integers, rank_elements, use_sizes, *_SHAPING, *_RESHAPING], ints, 3),
}


class Program:
    """A function of one tensor, which gives its last result and those that a rewrite must therefore leave alone."""

    def __init__(self, family, seed):
        kinds, numbers, rank = FAMILIES[family]
        choices = random.Random(f"{family} {seed}")
        self.array = numbers(choices.randint(1, 3), *(choices.randint(2, 7) for _ in range(rank - 1)), seed=seed)
        self._steps = []
        with tf.Graph().as_default():
            values = [tf.compat.v1.placeholder(self.array.dtype, self.array.shape)]
            while len(values) <= _STEPS:
                latest = len(values) - 1
                first, second = choices.choice([latest] * 3 + [choices.randint(0, latest)]), choices.randint(0, latest)
                step = choices.choice(kinds), first, second, choices.getrandbits(32), values[first].shape.as_list()
                with contextlib.suppress(ValueError, IndexError):  # the operands do not fit the op
                    result = _apply(step, values)
                    if result.shape.rank in range(1, 6) and 0 < (result.shape.num_elements() or 0) <= _LARGEST:
                        values.append(result)
                        self._steps.append(step)
        read = {first for _, first, *_ in self._steps}
        self._outputs = [at for at in range(1, len(values)) if at not in read or choices.random() < 0.1]

    def __call__(self, x):
        values = [x]
        for step in self._steps:
            values.append(_apply(step, values))
        return [values[at] for at in self._outputs]

    def __str__(self):
        steps = (f"{kind.__name__}(v{first} {shape}, v{second})" for kind, first, second, _, shape in self._steps)
        return "\n".join(f"v{at} = {step}" for at, step in enumerate(steps, 1))


def _apply(step, values):
    kind, first, second, seed, shape = step
    return kind(values[first], values[second], Draw(seed, shape))
