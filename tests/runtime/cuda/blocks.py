"""Small pieces of networks, in sizes that divide no tile. They are ONNX graphs, so that they need no TensorFlow."""

import numpy as np

from graphkiln.ir import Builder
from graphkiln.ir.values import shape_of
from graphkiln.rewrite import simplify

BLOCKS = {}


class Net(Builder):
    def __init__(self):
        super().__init__()
        self.random, self.arrays = np.random.default_rng(0), []

    def given(self, *shape, high=None):
        """An input whose first size is free."""
        self.arrays.append(self.weight(*shape) if high is None else self.random.integers(0, high, shape, np.int32))
        return self.input(self.arrays[-1].dtype, ["batch", *shape[1:]])

    def picture(self, *shape):
        return self.Transpose(self.given(*shape), perm=[0, len(shape) - 1, *range(1, len(shape) - 1)])

    def weight(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(np.float32)

    def conv(self, x, filters, *sizes, same=True, relu=True, **attrs):
        depth = shape_of(x)[1] // attrs.get("group", 1)
        kernel = self.weight(filters, depth, *sizes, scale=(depth * np.prod(sizes)) ** -0.5)
        y = self.Conv(x, kernel, self.weight(filters), **{"pads": [size // 2 * same for size in sizes] * 2} | attrs)
        return self.Relu(y) if relu else y

    def dense(self, x, width):
        depth = shape_of(x)[-1]
        return self.Add(self.MatMul(x, self.weight(depth, width, scale=depth**-0.5)), self.weight(width))

    def norm(self, x):
        centred = self.Sub(x, self.ReduceMean(x, [-1]))
        deviation = self.Sqrt(self.Add(self.ReduceMean(self.Mul(centred, centred), [-1]), 1e-5))
        return self.Mul(self.Div(centred, deviation), self.weight(shape_of(x)[-1]))

    def heads(self, x, perm):
        return self.Transpose(self.reshape(self.dense(x, 48), [-1, shape_of(x)[1], 2, 24]), perm=perm)


def block(kernels):
    """`kernels` is how many it should take in FP16."""

    def register(function):
        def make():
            results = function(net := Net())
            graph = net.finish(results if isinstance(results, list) else [results])
            simplify(graph)
            return graph, net.arrays

        make.kernels, BLOCKS[function.__name__] = kernels, make

    return register


@block(kernels=3)
def stem(net):
    x = net.conv(net.picture(2, 13, 18, 3), 24, 7, 7, strides=[2, 2])
    return net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])


@block(kernels=2)
def patches(net):
    return net.conv(net.picture(1, 9, 14, 3), 20, 4, 4, same=False, strides=[4, 4])


@block(kernels=5)
def inception(net):
    x = net.conv(net.picture(2, 5, 7, 3), 40, 3, 3)
    pooled = net.AveragePool(x, kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    towers = [net.conv(x, 16, 1, 1), net.conv(net.conv(x, 24, 1, 1), 16, 1, 3), net.conv(pooled, 8, 1, 1)]
    return net.conv(net.Concat(*towers, axis=1), 17, 3, 3, same=False)


@block(kernels=5)
def residual(net):
    x = net.conv(net.picture(1, 7, 5, 2), 64, 1, 1)
    x = net.Relu(net.Add(net.conv(net.conv(x, 24, 3, 3, dilations=[1, 2], pads=[1, 2, 1, 2]), 64, 1, 1, relu=False), x))
    return net.dense(net.ReduceMean(x, [2, 3], keepdims=0), 7)


@block(kernels=3)
def projection_shortcut(net):
    x = net.conv(net.picture(2, 7, 6, 2), 40, 1, 1)
    branch = net.conv(net.conv(x, 24, 3, 3, strides=[2, 2]), 72, 1, 1, relu=False)
    return net.Relu(net.Add(branch, net.conv(x, 72, 1, 1, relu=False, strides=[2, 2])))


@block(kernels=6)
def squeeze_excite(net):
    x = net.conv(net.conv(net.picture(2, 6, 5, 3), 24, 1, 1), 24, 5, 5, group=24, strides=[2, 1])
    gate = net.Sigmoid(net.conv(net.ReduceMean(x, [2, 3]), 24, 1, 1, relu=False))
    return net.conv(net.Mul(x, gate), 10, 1, 1)


@block(kernels=2)
def grouped_volume(net):
    return net.conv(net.conv(net.picture(1, 3, 4, 5, 2), 24, 1, 1, 1), 36, 2, 3, 1, group=3)


@block(kernels=3)
def transposed(net):
    x = net.conv(net.picture(1, 4, 3, 2), 16, 1, 1)
    kernel, bias = net.weight(16, 12, 3, 4, scale=0.2), net.weight(12)
    return net.Relu(net.ConvTranspose(x, kernel, bias, strides=[2, 3], pads=[1, 0, 0, 1]))


@block(kernels=2)
def deep_sum(net):
    return net.dense(net.given(3, 1100), 21)


@block(kernels=3)
def batched_products(net):
    return net.MatMul(net.given(2, 3, 19, 35), net.Transpose(net.given(2, 1, 21, 35), perm=[0, 1, 3, 2]))


@block(kernels=8)
def encoder(net):
    ids = net.given(2, 37, high=11)
    x = net.norm(net.Gather(net.weight(11, 48), ids))
    scores = net.Div(net.MatMul(net.heads(x, [0, 2, 1, 3]), net.heads(x, [0, 2, 3, 1])), 24**0.5)
    mask = net.Mul(net.cast(net.Equal(net.Unsqueeze(ids, [1, 2]), 0), np.float32), -1e12)
    mixed = net.MatMul(net.Softmax(net.Add(scores, mask), axis=-1), net.heads(x, [0, 2, 1, 3]))
    x = net.norm(net.Add(x, net.dense(net.reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [-1, 37, 48]), 48)))
    wide = net.dense(x, 72)
    return net.dense(net.Mul(net.Mul(wide, 0.5), net.Add(net.Erf(net.Div(wide, 2**0.5)), 1)), 5)


@block(kernels=7)
def folded_heads(net):
    """As bert4keras has them: in the batch for the products, and apart for the mask."""
    x, keep = net.given(2, 70, 16), net.Greater(net.given(2, 1, 1, 70), -1)
    query, key, value = (net.reshape(net.heads(x, [0, 2, 1, 3]), [-1, 70, 24]) for _ in range(3))
    scores = net.reshape(net.MatMul(query, net.Transpose(key, perm=[0, 2, 1])), [-1, 2, 70, 70])
    weights = net.Softmax(net.Where(keep, net.Mul(scores, 0.2), -np.inf), axis=-1)
    return net.MatMul(net.reshape(weights, [-1, 70, 70]), value)


@block(kernels=1)
def tanh_gelu(net):
    x = net.given(3, 50)
    curve = net.Tanh(net.Mul(net.Add(x, net.Mul(net.Pow(x, np.float32(3)), 0.044715)), (2 / np.pi) ** 0.5))
    return net.Mul(x, net.Mul(net.Add(curve, 1), 0.5))


@block(kernels=5)
def long_reductions(net):
    return [net.ReduceMax(net.given(1, 23, 29), [1, 2]), net.ReduceMean(net.Abs(net.given(1, 190 * 183)), [1])]


@block(kernels=5)
def bottleneck(net):
    x = net.conv(net.picture(3, 41, 37, 3), 176, 7, 7, strides=[2, 2])
    branch = net.conv(net.conv(net.conv(x, 48, 1, 1), 80, 3, 3), 176, 1, 1, relu=False)
    return net.Relu(net.Add(branch, x))


@block(kernels=4)
def towers(net):
    x = net.conv(net.picture(2, 19, 23, 2), 64, 1, 1)
    wide = net.conv(net.conv(x, 32, 1, 1), 48, 2, 5, dilations=[3, 1], pads=[1, 2, 2, 2])
    return net.conv(net.Concat(net.conv(x, 160, 1, 1), wide, axis=1), 23, 3, 3, strides=[2, 2], same=False)


@block(kernels=4)
def feed_forward(net):
    x = net.norm(net.given(7, 101, 208))
    return net.norm(net.Add(x, net.dense(net.Gelu(net.dense(x, 560)), 208)))


@block(kernels=3)
def centred_columns(net):
    """The mean takes several steps, so no tile holds all that is to be centred."""
    x = net.given(1, 300, 35)
    return net.Tanh(net.ReduceSum(net.Abs(net.Sub(x, net.ReduceMean(x, [1]))), [1]))
