"""Every way that the tuner could choose to compute a block gives ONNX Runtime's answer."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from graphkiln.ir.lineage import name_tensors
from graphkiln.precision import Scheme
from graphkiln.precision.quantize import tensors_to_calibrate
from graphkiln.runtime.cuda import tuning
from graphkiln.runtime.cuda.fusion import fuse
from graphkiln.runtime.cuda.kernels import code, library, tactics_for, teams
from graphkiln.runtime.cuda.kernels.checks import number_checks
from graphkiln.runtime.cuda.kernels.tactic import Target
from graphkiln.runtime.cuda.rules import convolutions, specialise
from graphkiln.runtime.devices import open_accelerator
from graphkiln.runtime.executor import Executor
from tests.runtime.cuda.blocks import BLOCKS, Net

HOPPER = Target("Hopper", 90, 132, 227 << 10, overlaps=True)
AMPERE = Target("Ampere", 80, 108, 163 << 10, tf32=True)

# The norm of the error, as a share of that of the answers. In 8 bits, a tie can round either way.
ERRORS = {"fp32": 2e-6, "tf32": 2e-3, "fp16": 2e-3, "bf16": 2e-2, "int8": 1e-2, "fp8": 2e-2}
EIGHT_BIT_BLOCKS = ["stem", "inception", "residual", "squeeze_excite", "deep_sum", "encoder"]
LARGE_BLOCKS = ["bottleneck", "towers", "feed_forward"]
SMALL_BLOCKS = [name for name in BLOCKS if name not in LARGE_BLOCKS]
IN_TEAMS = [(name, precision) for name in LARGE_BLOCKS for precision in ("fp16", "int8")]
IN_TEAMS += [("bottleneck", "fp8"), ("feed_forward", "bf16")]


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """Let these small blocks take the paths that are meant for large ones."""
    monkeypatch.setattr(convolutions, "FEWEST_WORTH_JOINING", 0)
    monkeypatch.setattr(library, "SMALLEST_WORTH_TIMING", 0)
    monkeypatch.setattr(teams, "_FEWEST_OPERATIONS", 0)


def in_precision(name, precision):
    """The graph, its inputs, and the answers: those of FP32, or in 8 bits those of this very graph."""
    graph, arrays = BLOCKS[name]()
    if precision not in ("int8", "fp8"):
        return Scheme(precision).applied(graph), arrays, Executor(graph, None)(arrays)
    for index, node in enumerate(graph):
        node.metadata_props["origin"] = f"node{index}"
    name_tensors(graph, [f"input{index}" for index in range(len(arrays))])
    graph = Scheme(precision, for_gpu=True).applied(graph, dict.fromkeys(tensors_to_calibrate(graph), (-5.3, 5.3)))
    return graph, arrays, Executor(graph, None)(arrays)


def groups_of(graph, arrays, target):
    groups = fuse(specialise(graph, [array.shape for array in arrays], target)).groups
    number_checks(groups)
    return groups


def assert_close(answers, wanted, precision):
    for got, want in zip(answers, wanted, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert np.linalg.norm(got - want) <= ERRORS[precision] * np.linalg.norm(want)


def run(graph, arrays, device, precision):
    executor = Executor(graph, open_accelerator(device, precision))
    answers = executor(arrays)
    [runner] = executor.runners
    assert runner.program_for(arrays)[0], "it ran on the CPU"
    return answers


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_fuse_into_few_kernels(name):
    graph, arrays = BLOCKS[name]()
    assert len(groups_of(Scheme("fp16").applied(graph), arrays, HOPPER)) == BLOCKS[name].kernels


@pytest.mark.parametrize("name", SMALL_BLOCKS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tactics(name, precision, device, monkeypatch):
    graph, arrays, wanted = in_precision(name, precision)
    target = open_accelerator(device, precision).device.target
    most = max(len(tactics_for(group, target)) for group in groups_of(graph, arrays, target))
    # The interpreter is slow. Between the two precisions, it takes the first, the second and the last.
    for index in range(most) if device == "cuda" else {"fp32": [0], "fp16": [1, -1]}[precision]:
        monkeypatch.setattr(tuning, "tactics_for", lambda *args, i=index: [(all := tactics_for(*args))[i % len(all)]])
        assert_close(run(graph, arrays, device, precision), wanted, precision)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision"), IN_TEAMS)
def test_teams_that_take_many_tiles(name, precision, monkeypatch):
    """On three multiprocessors, the rings go round many times, and the last round is ragged."""
    graph, arrays, wanted = in_precision(name, precision)
    target = replace(open_accelerator("cuda", precision).device.target, processors=3)
    if not (most := max(len(teams.team_tactics(group, target)) for group in groups_of(graph, arrays, target))):
        pytest.skip("only Hopper has kernels in teams")

    def tactic(index, group, real):
        found = teams.team_tactics(group, target)
        return [found[index % len(found)]] if found else tactics_for(group, real)[:1]

    for index in range(most):
        monkeypatch.setattr(tuning, "tactics_for", functools.partial(tactic, index))
        assert_close(run(graph, arrays, "cuda", precision), wanted, precision)


@pytest.mark.parametrize("name", EIGHT_BIT_BLOCKS)
@pytest.mark.parametrize("precision", ["tf32", "bf16", "int8", "fp8"])
def test_other_precisions(name, precision, device):
    if (device, precision) == ("interpreter", "tf32"):
        pytest.skip("only a GPU has TF32")
    graph, arrays, wanted = in_precision(name, precision)
    assert_close(run(graph, arrays, device, precision), wanted, precision)


@pytest.mark.parametrize("name", ["inception", "residual"])
def test_tensors_stay_in_8_bits_between_layers(name):
    graph, arrays, _ = in_precision(name, "int8")
    *inner, _ = groups_of(graph, arrays, HOPPER)
    inner = inner[:-2] if name == "residual" else inner  # what its mean reads is not quantised
    assert {view.dtype.name for group in inner for _, view in group.stores} == {"int8"}


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_pytorchs_kernels_alone(name, precision, device):
    graph, arrays, wanted = in_precision(name, precision)
    assert_close(run(graph, arrays, f"{device}-library", precision), wanted, precision)


def test_a_norm_that_takes_rows_in_rounds(device, monkeypatch):
    rows = 16 * open_accelerator(device, "fp32").device.target.processors + 5
    graph = (net := Net()).finish([net.norm(net.Mul(net.given(1, rows, 530), net.weight(rows, 1)))])
    monkeypatch.setattr(
        tuning, "tactics_for", lambda *args: [each for each in tactics_for(*args) if "8 rounds" in each.name]
    )
    assert_close(run(graph, net.arrays, device, "fp32"), Executor(graph, None)(net.arrays), "fp32")


def test_a_sum_after_8_bit_products_is_read_in_16_bits():
    graph, arrays, _ = in_precision("feed_forward", "int8")
    *_, norm = groups_of(graph, arrays, HOPPER)
    assert [view.dtype.name for view in norm.sources if len(view.order) > 1] == ["float16"] * 2


@pytest.mark.parametrize("name", ["inception", "encoder"])
def test_offsets_of_64_bits(name, device, monkeypatch):
    monkeypatch.setattr(code, "_LARGEST_32_BIT_BUFFER", 0)
    graph, arrays, wanted = in_precision(name, "fp16")
    assert_close(run(graph, arrays, device, "fp16"), wanted, "fp16")


@pytest.mark.parametrize(
    ("target", "name", "precision"),
    [
        (AMPERE, "encoder", "fp16"),
        (AMPERE, "deep_sum", "tf32"),
        (AMPERE, "patches", "int8"),
        (HOPPER, "deep_sum", "fp8"),
    ],
)
def test_kernels_compile_without_a_gpu(target, name, precision):
    graph, arrays, _ = in_precision(name, precision)
    assert_compiled([tactics_for(group, target)[0] for group in groups_of(graph, arrays, target)], target)


@pytest.mark.parametrize(("name", "precision"), [("bottleneck", "int8"), ("towers", "fp16")])
def test_kernels_in_teams_compile_without_a_gpu(name, precision):
    graph, arrays, _ = in_precision(name, precision)
    target = replace(HOPPER, processors=3)
    found = [teams.team_tactics(group, target) for group in groups_of(graph, arrays, target)]
    assert sum(map(bool, found)) >= 3
    assert_compiled([tactic for tactics in found for tactic in tactics[:1] + tactics[-1:]], target)


def assert_compiled(tactics, target):
    from graphkiln.runtime.cuda.device.compiler import compile_all

    for binary in compile_all([kernel for tactic in tactics for kernel in tactic.kernels]):
        assert not isinstance(binary, str), binary
        assert binary.cubin.startswith(b"\x7fELF") and binary.shared_memory <= target.shared_memory
