"""What the rules and the fuser leave in memory."""

import numpy as np

from graphkiln.precision import Scheme
from tests.runtime.cuda.blocks import Net
from tests.runtime.cuda.test_kernels import AMPERE, HOPPER, groups_of, run


def large_stores(net, result):
    """The types of the pictures between the layers, in FP16."""
    *inner, _ = groups_of(Scheme("fp16").applied(net.finish([result])), net.arrays, HOPPER)
    return {view.dtype.name for group in inner for _, view in group.stores if view.shape[-1] > 1}


def test_swish_before_squeeze_and_excite_is_stored_narrow():
    x = (net := Net()).conv(net.picture(1, 5, 5, 3), 8, 3, 3, relu=False)
    x = net.Mul(x, net.Sigmoid(x))
    gate = net.Sigmoid(net.conv(net.ReduceMean(x, [2, 3]), 8, 1, 1, relu=False))
    assert large_stores(net, net.conv(net.Mul(x, gate), 4, 1, 1)) == {"float16"}


def test_an_upsampled_picture_is_stored_narrow():
    x = (net := Net()).LeakyRelu(net.conv(net.picture(1, 5, 5, 3), 8, 3, 3, relu=False))
    x = net.Resize(x, None, np.float32([1, 1, 2, 2]), mode="nearest")
    assert large_stores(net, net.conv(x, 4, 1, 1)) == {"float16"}


def test_only_weights_for_tensor_cores_are_rounded_to_tf32():
    x = (net := Net()).conv(net.conv(net.picture(1, 5, 5, 8), 8, 3, 3, group=8), 8, 1, 1)
    groups = groups_of(net.finish([x]), net.arrays, AMPERE)
    depthwise, dense = (views[1].buffer.content for group in groups for views in group.indexed.values())
    assert (depthwise.view(np.uint32) % 2**13).any() and not (dense.view(np.uint32) % 2**13).any()


def test_a_scalar_does_not_send_its_segment_to_the_cpu(device):
    x = (net := Net()).given(3)
    graph = net.finish([net.Mul(x, net.Gather(x, np.int64(1)))])
    np.testing.assert_array_equal(*run(graph, net.arrays, device, "fp32"), net.arrays[0] * net.arrays[0][1])
