"""A network in JAX, for the XLA peer. XLA is also TensorFlow's own compiler."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu.networks import Net

_ACTIVATIONS = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "leaky": functools.partial(jax.nn.leaky_relu, negative_slope=0.1),
}
_LAYOUT = "NHWC", "HWIO", "NHWC"


def compiled(case):
    """FP16. Returns a call that queues a run, one that waits, and one that gives the answers."""
    sample, net, last = case.sample(), JaxNet(), []
    x = jnp.asarray(sample, jnp.float16 if sample.dtype.kind == "f" else None)
    jax.eval_shape(lambda x: case.network(net, x), x)
    weights = jax.device_put(net.drawn)
    run = jax.jit(lambda weights, x: case.network(JaxNet(iter(weights)), x)).lower(weights, x).compile()

    def queue():
        last[:] = run(weights, x)

    return queue, lambda: jax.block_until_ready(last), lambda: [np.asarray(each, np.float32) for each in last]


class JaxNet(Net):
    add, multiply = staticmethod(operator.add), staticmethod(operator.mul)

    def constant(self, array):
        return array.astype(np.float16)

    def channels(self, x):
        return x.shape[-1]

    length = channels

    def convolve(self, x, kernel, bias, stride, pads, depthwise):
        geometry, groups = ((stride, stride), [(pad, pad) for pad in pads]), x.shape[-1] if depthwise else 1
        return (
            jax.lax.conv_general_dilated(x, kernel, *geometry, dimension_numbers=_LAYOUT, feature_group_count=groups)
            + bias
        )

    def spread(self, x, kernel, bias):
        return (
            jax.lax.conv_transpose(x, kernel, (2, 2), "VALID", dimension_numbers=_LAYOUT, transpose_kernel=True) + bias
        )

    def max_pool(self, x, side, pad):
        pads = [(0, 0), (pad, pad), (pad, pad), (0, 0)]
        return jax.lax.reduce_window(x, np.float16(-np.inf), jax.lax.max, (1, side, side, 1), (1, 2, 2, 1), pads)

    def average_pool(self, x):
        def total(x):
            return jax.lax.reduce_window(x, np.float16(0), jax.lax.add, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")

        return total(x) / total(jnp.ones_like(x[:1, :, :, :1]))

    def upsample(self, x):
        return x.repeat(2, 1).repeat(2, 2)

    def mean(self, x):
        return x.mean(range(1, x.ndim - 1), keepdims=True)

    def flatten(self, x):
        return x.reshape(len(x), -1)

    def tokens(self, x):
        return x.reshape(len(x), -1, x.shape[-1])

    def first(self, x):
        return x[:, 0]

    def join(self, parts):
        return jnp.concatenate(parts, -1)

    def lookup(self, table, ids):
        return jnp.take(table, ids, axis=0)

    def linear(self, x, kernel, bias):
        return x @ kernel + bias

    def activate(self, x, name):
        return (_ACTIVATIONS.get(name) or getattr(jax.nn, name))(x)

    def layer_norm(self, x, scale, shift):
        return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * scale + shift

    def attend(self, *projections, heads):
        query, key, value = (each.reshape(*each.shape[:2], heads, -1) for each in projections)
        scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5)
        return jnp.einsum("bhqk,bkhd->bqhd", scores, value).reshape(projections[0].shape)
