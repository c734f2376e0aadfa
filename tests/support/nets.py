"""Small networks, written as GraphDefs with no TensorFlow, so that their tests run wherever there is a GPU."""

import numpy as np

from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.tensors import encode_tensor


def _attribute(value):
    if isinstance(value, np.ndarray):
        return {"tensor": encode_tensor(value)}
    if isinstance(value, np.dtype):
        return {"type": encode_tensor(np.zeros((), value)).dtype}
    if isinstance(value, tuple):
        return {"shape": {"dim": [{"size": size or -1} for size in value]}}
    if isinstance(value, list):
        return {"list": {"i": value}}
    return {"s": value.encode()} if isinstance(value, str) else {{bool: "b", int: "i", float: "f"}[type(value)]: value}


class Net:
    """`net.Relu(x)` adds a node and gives its name. An operand that is no name becomes a constant."""

    def __init__(self):
        self._graph, self._random = pb.GraphDef(), np.random.default_rng(0)
        self.inputs = []

    def __getattr__(self, op):
        def add(*inputs, name=None, **attrs):
            names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
            node = self._graph.node.add(name=name or f"{op}_{len(self._graph.node)}", op=op, input=names)
            typed = {} if op in ("Cast", "Const", "GatherV2", "Placeholder") else {"T": np.dtype("f4")}
            for key, value in (typed | attrs).items():
                node.attr[key].CopyFrom(pb.AttrValue(**_attribute(value)))
            return node.name

        return add

    def _constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
        return self.Const(value=array, dtype=array.dtype)

    def input(self, name, *shape):
        self.inputs.append(self.Placeholder(name=name, dtype=np.dtype("f4"), shape=shape))
        return name

    def weights(self, *shape):
        return self._random.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape)

    def dense(self, x, width, units, name=None):
        return self.BiasAdd(self.MatMul(x, self.weights(width, units), name=name), self.weights(units) / 10)

    def conv(self, x, width, units, size=3, name=None):
        x = self.Conv2D(x, self.weights(size, size, width, units), strides=[1] * 4, padding="SAME", name=name)
        return self.BiasAdd(x, self.weights(units) / 10)

    def save(self, path, **outputs):
        """Gives keywords for `load` and `build`."""
        for name, value in outputs.items():
            self.Identity(value, name=name)
        path.write_bytes(self._graph.SerializeToString())
        return {"path": path, "inputs": self.inputs, "outputs": list(outputs)}


def towers(path):
    """Each of the structures that 8-bit plans treat apart: pools, a concatenation, a residual and a lone norm."""
    net, pool = Net(), {"ksize": [1, 3, 3, 1], "padding": "SAME"}
    x = net.Relu(net.conv(net.input("image", None, 8, 8, 3), 3, 16, name="stem"), name="stem_relu")
    x = net.MaxPool(x, strides=[1, 2, 2, 1], **pool)
    left = net.Relu6(net.conv(x, 16, 8, name="left"))
    right = net.Relu(net.conv(net.AvgPool(x, strides=[1] * 4, **pool), 16, 8, 1, name="right"))
    x = net.ConcatV2(left, right, 3, N=2, name="joined")
    x = net.AddV2(net.conv(x, 16, 16, name="branch"), x, name="sum")
    x = net.Relu(net.AddV2(net.Mul(x, np.linspace(0.5, 1.5, 16)), np.linspace(-0.2, 0.2, 16), name="norm"))
    x = net.Mean(net.Relu(net.conv(x, 16, 16, 1, name="last")), [1, 2])
    return net.save(path, y=net.Mul(net.dense(x, 16, 10, name="head"), 1.0 / 3))


def images(count, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 8, 8, 3)).astype(np.float32)


def rows(count, width, seed=0):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)
