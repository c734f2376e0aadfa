"""Each architecture, written once. A `Net` makes it a GraphDef, a PyTorch module or a JAX function.

Weights are seeded, and batch norms are already folded into them, on every side alike.
"""

import math
from dataclasses import dataclass

import numpy as np


class Net:
    """Subclasses supply the ops. Pictures are channels-last, and convolutions are padded as in torchvision."""

    def __init__(self, weights=None):
        """`weights` gives those that an earlier pass has drawn, in their order."""
        self.drawn, self._given = [], weights

    def weight(self, *shape, scale):
        if self._given is not None:
            return next(self._given)
        random = np.random.default_rng(len(self.drawn))
        self.drawn.append(self.constant(random.standard_normal(shape, np.float32) * np.float32(scale)))
        return self.drawn[-1]

    def conv(self, x, filters, size=1, stride=1, padded=True, activation="relu", gain=2.0):
        """With no `filters`, it is depthwise."""
        size = (size, size) if isinstance(size, int) else size
        depth, width = (self.channels(x), filters) if filters else (1, self.channels(x))
        kernel = self.weight(*size, depth, width, scale=(gain / (size[0] * size[1] * depth)) ** 0.5)
        pads = [side // 2 * padded for side in size]
        x = self.convolve(x, kernel, self.weight(width, scale=0.1), stride, pads, not filters)
        return self.activate(x, activation) if activation else x

    def dense(self, x, width):
        depth = self.channels(x)
        return self.linear(x, self.weight(depth, width, scale=depth**-0.5), self.weight(width, scale=0.1))

    def norm(self, x):
        return self.layer_norm(x, self.weight(self.channels(x), scale=1), self.weight(self.channels(x), scale=0.1))

    def self_attention(self, x):
        return self.dense(self.attend(*[self.dense(x, 768) for _ in range(3)], heads=12), 768)

    def feed_forward(self, x):
        return self.dense(self.activate(self.dense(x, 3072), "gelu"), 768)


def inception_v3(net, x):
    def tower(x, *layers):
        for layer in layers:
            x = net.conv(x, *layer)
        return x

    def pooled(x, filters):
        return net.conv(net.average_pool(x), filters)

    def fork(x):
        return [net.conv(x, 384, (1, 3)), net.conv(x, 384, (3, 1))]

    x = net.max_pool(tower(x, (32, 3, 2, False), (32, 3, 1, False), (64, 3)), 3, 0)
    x = net.max_pool(tower(x, (80,), (192, 3, 1, False)), 3, 0)
    for filters in (32, 64, 64):
        x = net.join([net.conv(x, 64), tower(x, (48,), (64, 5)), tower(x, (64,), (96, 3), (96, 3)), pooled(x, filters)])
    x = net.join([net.conv(x, 384, 3, 2, False), tower(x, (64,), (96, 3), (96, 3, 2, False)), net.max_pool(x, 3, 0)])
    wide, tall = (1, 7), (7, 1)
    for n in (128, 160, 160, 192):
        short, long = (
            tower(x, (n,), (n, wide), (192, tall)),
            tower(x, (n,), (n, tall), (n, wide), (n, tall), (192, wide)),
        )
        x = net.join([net.conv(x, 192), short, long, pooled(x, 192)])
    short, long = tower(x, (192,), (320, 3, 2, False)), tower(x, (192,), (192, wide), (192, tall), (192, 3, 2, False))
    x = net.join([short, long, net.max_pool(x, 3, 0)])
    for _ in range(2):
        x = net.join([net.conv(x, 320), *fork(net.conv(x, 384)), *fork(tower(x, (448,), (384, 3))), pooled(x, 192)])
    return [net.dense(net.flatten(net.mean(x)), 601)]


def resnet50(net, x):
    """Version 1.5: the stride is on the 3x3 convolution."""
    x = net.max_pool(net.conv(x, 64, 7, 2), 3, 1)
    for stage, (blocks, width) in enumerate([(3, 64), (4, 128), (6, 256), (3, 512)]):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            skip = x if block else net.conv(x, 4 * width, 1, stride, activation=None, gain=1)
            x = net.conv(net.conv(net.conv(x, width), width, 3, stride), 4 * width, activation=None, gain=0.25)
            x = net.activate(net.add(x, skip), "relu")
    return [net.dense(net.flatten(net.mean(x)), 1000)]


def bert(net, ids):
    x = net.lookup(net.weight(21128, 768, scale=1), ids)
    x = net.norm(net.add(x, net.weight(net.length(ids), 768, scale=1)))
    for _ in range(12):
        x = net.norm(net.add(x, net.self_attention(x)))
        x = net.norm(net.add(x, net.feed_forward(x)))
    return [net.activate(net.dense(net.first(x), 768), "tanh")]


def yolov3(net, x):
    """Up to its three heads."""

    def conv(x, filters, size=1, stride=1, gain=2.0):
        return net.conv(x, filters, size, stride, activation="leaky", gain=gain)

    x, stages, heads = conv(x, 32, 3), [], []
    for width, blocks in [(64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)]:
        x = conv(x, width, 3, 2, gain=1)
        for _ in range(blocks):
            x = net.add(x, conv(conv(x, width // 2), width, 3, gain=0.1))
        stages.append(x)
    for width, skip in [(512, None), (256, stages[-2]), (128, stages[-3])]:
        x = x if skip is None else net.join([net.upsample(conv(x, width)), skip])
        x = conv(conv(conv(conv(conv(x, width), 2 * width, 3), width), 2 * width, 3), width)
        heads.append(net.conv(conv(x, 2 * width, 3), 255, activation=None))
    return heads


def _mobile(net, x, stages, activation, excites):
    x = net.conv(x, 32, 3, 2, activation=activation)
    for growth, width, blocks, stride, size in stages:
        for block in range(blocks):
            skip, depth = x, net.channels(x)
            x = net.conv(x, depth * growth, activation=activation) if growth > 1 else x
            x = net.conv(x, None, size, 1 if block else stride, activation=activation)
            if excites:
                squeezed = net.conv(net.mean(x), depth // 4, activation=activation)
                x = net.multiply(x, net.conv(squeezed, depth * growth, activation="sigmoid"))
            x = net.conv(x, width, activation=None, gain=0.5 if block else 1 + 3 * excites)
            x = net.add(x, skip) if block else x
    return [net.dense(net.flatten(net.mean(net.conv(x, 1280, activation=activation))), 1000)]


def mobilenet_v2(net, x):
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    return _mobile(net, x, [(*stage, 3) for stage in stages], "relu6", excites=False)


def efficientnet_b0(net, x):
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3), (6, 112, 3, 1, 5)]
    return _mobile(net, x, [*stages, (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)], "swish", excites=True)


def unet(net, x):
    skips = []
    for width in (32, 64, 128, 256):
        skips.append(x := net.conv(net.conv(x, width, 3), width, 3))
        x = net.max_pool(x, 2, 0)
    x = net.conv(net.conv(x, 512, 3), 512, 3)
    for skip in reversed(skips):
        width = net.channels(skip)
        x = net.spread(x, net.weight(2, 2, width, 2 * width, scale=(2 * width) ** -0.5), net.weight(width, scale=0.1))
        x = net.conv(net.conv(net.join([x, skip]), width, 3), width, 3)
    return [net.conv(x, 2, activation=None)]


def vit(net, x):
    """ViT-B/16, with its tokens averaged in place of a class token."""
    x = net.add(net.tokens(net.conv(x, 768, 16, 16, False, None, 1)), net.weight(196, 768, scale=1))
    for _ in range(12):
        x = net.add(x, net.self_attention(net.norm(x)))
        x = net.add(x, net.feed_forward(net.norm(x)))
    return [net.dense(net.flatten(net.mean(net.norm(x))), 1000)]


@dataclass(frozen=True)
class Case:
    network: object
    shape: tuple

    @property
    def name(self):
        return f"{self.network.__name__}:{'x'.join(map(str, self.shape[: 2 if len(self.shape) == 2 else 1]))}"

    def sample(self, seed=0):
        random = np.random.default_rng(seed)
        if len(self.shape) == 2:
            return random.integers(0, 21128, self.shape, np.int32)
        return random.standard_normal(math.prod(self.shape), np.float32).reshape(self.shape)


def _pictures(network, side, *batches):
    return [Case(network, (batch, side, side, 3)) for batch in batches]


UNTUNED = (mobilenet_v2, efficientnet_b0, unet, vit)
"""These show how the kernels do beyond the networks that they were made for."""

CASES = [
    *_pictures(inception_v3, 299, 2, 64),
    *_pictures(resnet50, 224, 1, 8, 128),
    *(Case(bert, shape) for shape in [(16, 25), (1, 128), (128, 128)]),
    *_pictures(yolov3, 416, 1, 16),
    *_pictures(mobilenet_v2, 224, 1, 13),
    *_pictures(efficientnet_b0, 224, 1, 7),
    *_pictures(unet, 256, 1, 5),
    *_pictures(vit, 224, 1, 11),
]
