"""A network as a frozen GraphDef, in the ops that TensorFlow would write. TensorFlow itself is not needed."""

from dataclasses import dataclass

import numpy as np

from benchmarks.gpu.networks import Net
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.tensors import encode_tensor


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple
    """With -1 for the batch."""


def write_graphdef(case, path):
    """Returns the names of the input and of the outputs."""
    net, sample = GraphDefNet(), case.sample()
    shape = (-1, *sample.shape[1:])
    stated = pb.AttrValue(shape={"dim": [{"size": size} for size in shape]})
    x = net.node("Placeholder", shape, dtype=pb.AttrValue(type=encode_tensor(sample[:0]).dtype), shape=stated)
    outputs = case.network(net, x)
    path.write_bytes(net.graph.SerializeToString())
    return x.name, [each.name for each in outputs]


class GraphDefNet(Net):
    def __init__(self):
        super().__init__()
        self.graph = pb.GraphDef()

    def node(self, op, result, /, *inputs, **attrs):
        names = [(each if isinstance(each, Tensor) else self.constant(each)).name for each in inputs]
        node = self.graph.node.add(name=f"{op}_{len(self.graph.node)}", op=op, input=names)
        for name, value in attrs.items():
            kind = {bool: "b", float: "f", int: "i", bytes: "s", list: "list"}.get(type(value))
            node.attr[name].CopyFrom(
                pb.AttrValue(**{kind: {"i": value} if kind == "list" else value}) if kind else value
            )
        return Tensor(node.name, tuple(result))

    def constant(self, value):
        array = np.asarray(value)
        tensor = encode_tensor(array.astype(np.float32 if array.dtype.kind == "f" else np.int32))
        return self.node("Const", array.shape, dtype=pb.AttrValue(type=tensor.dtype), value=pb.AttrValue(tensor=tensor))

    def map(self, op, x, *others, **attrs):
        return self.node(op, x.shape, x, *others, **attrs)

    def reshape(self, x, *shape):
        return self.node("Reshape", shape, x, shape)

    def slide(self, op, x, sides, stride, pads, channels, *operands, **attrs):
        sizes = [(n + 2 * pad - side) // stride + 1 for n, pad, side in zip(x.shape[1:3], pads, sides, strict=True)]
        explicit = [0, 0, pads[0], pads[0], pads[1], pads[1], 0, 0]
        attrs |= {"padding": b"EXPLICIT", "explicit_paddings": explicit} if any(pads) else {"padding": b"VALID"}
        return self.node(op, (-1, *sizes, channels), x, *operands, strides=[1, stride, stride, 1], **attrs)

    def channels(self, x):
        return x.shape[-1]

    length = channels

    def convolve(self, x, kernel, bias, stride, pads, depthwise):
        op, (*sides, _, width) = "DepthwiseConv2dNative" if depthwise else "Conv2D", kernel.shape
        kernel = self.reshape(kernel, *sides, width, 1) if depthwise else kernel
        return self.map("BiasAdd", self.slide(op, x, sides, stride, pads, width, kernel), bias)

    def spread(self, x, kernel, bias):
        shape = (-1, 2 * x.shape[1], 2 * x.shape[2], kernel.shape[2])
        spread = self.node("Conv2DBackpropInput", shape, shape[1:3], kernel, x, strides=[1, 2, 2, 1], padding=b"VALID")
        return self.map("BiasAdd", spread, bias)

    def max_pool(self, x, side, pad):
        return self.slide("MaxPool", x, (side, side), 2, (pad, pad), x.shape[-1], ksize=[1, side, side, 1])

    def average_pool(self, x):
        return self.map("AvgPool", x, ksize=[1, 3, 3, 1], strides=[1, 1, 1, 1], padding=b"SAME")

    def upsample(self, x):
        shape = (-1, 2 * x.shape[1], 2 * x.shape[2], x.shape[3])
        return self.node("ResizeNearestNeighbor", shape, x, shape[1:3])

    def mean(self, x, axes=None):
        axes = axes or list(range(1, len(x.shape) - 1))
        return self.node("Mean", [1 if axis in axes else n for axis, n in enumerate(x.shape)], x, axes, keep_dims=True)

    def flatten(self, x):
        return self.reshape(x, -1, x.shape[-1])

    def tokens(self, x):
        return self.reshape(x, -1, x.shape[1] * x.shape[2], x.shape[3])

    def first(self, x):
        return self.flatten(self.map("Slice", x, [0, 0, 0], [-1, 1, -1]))

    def join(self, parts):
        return self.node("ConcatV2", (*parts[0].shape[:-1], sum(map(self.channels, parts))), *parts, 3)

    def add(self, x, y):
        return self.map("AddV2", x, y)

    def multiply(self, x, y):
        return self.map("Mul", x, y)

    def lookup(self, table, ids):
        return self.node("GatherV2", (*ids.shape, table.shape[1]), table, ids, 0)

    def linear(self, x, kernel, bias):
        product = self.map("MatMul", self.flatten(x), kernel)
        return self.map("BiasAdd", self.reshape(product, *x.shape[:-1], kernel.shape[1]), bias)

    def activate(self, x, name):
        if name == "gelu":
            return self.multiply(self.multiply(x, 0.5), self.add(self.map("Erf", self.map("RealDiv", x, 2**0.5)), 1.0))
        if name == "swish":
            return self.multiply(x, self.map("Sigmoid", x))
        return self.map("LeakyRelu", x, alpha=0.1) if name == "leaky" else self.map(name.capitalize(), x)

    def layer_norm(self, x, scale, shift):
        centred = self.map("Sub", x, self.mean(x, [2]))
        factor = self.map("Rsqrt", self.add(self.mean(self.map("Square", centred), [2]), 1e-5))
        return self.add(self.multiply(self.multiply(centred, factor), scale), shift)

    def attend(self, *projections, heads):
        _, length, width = projections[0].shape
        split = (self.reshape(each, -1, length, heads, width // heads) for each in projections)
        query, key, value = (self.map("Transpose", each, [0, 2, 1, 3]) for each in split)
        scores = self.multiply(self.map("BatchMatMulV2", query, key, adj_y=True), (width // heads) ** -0.5)
        mixed = self.map("BatchMatMulV2", self.map("Softmax", scores), value)
        return self.reshape(self.map("Transpose", mixed, [0, 2, 1, 3]), -1, length, width)
