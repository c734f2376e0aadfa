"""A network in PyTorch: the FP32 reference, and the `torch.compile` peer."""

import functools
import operator

import torch
from torch.nn import functional

from benchmarks.gpu.networks import Net

_ACTIVATIONS = {"leaky": functools.partial(functional.leaky_relu, negative_slope=0.1), "swish": functional.silu}


class Module(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.network, net = case.network, TorchNet()
        self.network(net, _as_channels_first(torch.from_numpy(case.sample()[:1])))
        self.weights = torch.nn.ParameterList(net.drawn)

    def forward(self, x):
        results = self.network(TorchNet(iter(self.weights)), _as_channels_first(x))
        return [each.permute(0, 2, 3, 1) if each.dim() == 4 else each for each in results]


def reference(case, sample, device="cuda"):
    """In FP32, with no TF32."""
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return [each.cpu().numpy() for each in Module(case).to(device)(torch.from_numpy(sample).to(device))]


@torch.no_grad()
def compiled(case):
    """FP16, channels-last, frozen, in a CUDA graph. Returns calls that queue a run, wait, and give the answers."""
    torch.backends.cudnn.benchmark = True
    x = torch.from_numpy(case.sample()).cuda()
    x = x.half() if x.is_floating_point() else x
    module = Module(case).eval().cuda().half().to(memory_format=torch.channels_last)
    run = torch.compile(module, dynamic=False, fullgraph=True, options={"freezing": True})
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            run(x)
    with torch.cuda.graph(graph, stream=stream):
        results = run(x)
    graph.held = x, run
    return graph.replay, torch.cuda.synchronize, lambda: [each.float().cpu().numpy() for each in results]


def _as_channels_first(x):
    return x.permute(0, 3, 1, 2) if x.dim() == 4 else x


class TorchNet(Net):
    add, multiply = staticmethod(operator.add), staticmethod(operator.mul)

    def constant(self, array):
        tensor = torch.from_numpy(array)
        return tensor.permute(3, 2, 0, 1) if array.ndim == 4 else tensor

    def channels(self, x):
        return x.shape[1 if x.dim() == 4 else -1]

    length = channels

    def convolve(self, x, kernel, bias, stride, pads, depthwise):
        return functional.conv2d(x, kernel, bias, stride, pads, groups=x.shape[1] if depthwise else 1)

    def spread(self, x, kernel, bias):
        return functional.conv_transpose2d(x, kernel, bias, 2)

    def max_pool(self, x, side, pad):
        return functional.max_pool2d(x, side, 2, pad)

    def average_pool(self, x):
        return functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)

    def upsample(self, x):
        return functional.interpolate(x, scale_factor=2.0)

    def mean(self, x):
        return x.mean((2, 3) if x.dim() == 4 else 1, keepdim=True)

    def flatten(self, x):
        return x.flatten(1)

    def tokens(self, x):
        return x.flatten(2).transpose(1, 2)

    def first(self, x):
        return x[:, 0]

    def join(self, parts):
        return torch.cat(parts, 1)

    def lookup(self, table, ids):
        return functional.embedding(ids, table)

    def linear(self, x, kernel, bias):
        return functional.linear(x, kernel.T, bias)

    def activate(self, x, name):
        return (_ACTIVATIONS.get(name) or getattr(functional, name))(x)

    def layer_norm(self, x, scale, shift):
        return functional.layer_norm(x, x.shape[-1:], scale, shift)

    def attend(self, *projections, heads):
        split = [each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections]
        return functional.scaled_dot_product_attention(*split).transpose(1, 2).flatten(2)
