"""Suppression and top-k on the GPU give exactly what the CPU gives, which the table of ops compares with TensorFlow."""

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime.cuda.fusion import Kind, fuse
from graphkiln.runtime.cuda.kernels import selection, tactics_for
from graphkiln.runtime.cuda.rules import specialise
from graphkiln.runtime.executor import Executor
from graphkiln.runtime.tensorrt.dialect import in_dialect
from tests.runtime.cuda.test_kernels import AMPERE, HOPPER
from tests.support.devices import CUDA_DEVICES, LIBRARY_DEVICES
from tests.support.nets import Net

on_every_device = pytest.mark.parametrize("device", [*CUDA_DEVICES, *LIBRARY_DEVICES])


def saved(net, folder, node, count):
    return net.save(folder / "model.pb", **{f"y{port}": f"{node}:{port}" for port in range(count)})


def combined(folder, classes, lists, *limits, **attrs):
    net = Net()
    boxes, scores = net.input("boxes", None, None, lists, 4), net.input("scores", None, None, classes)
    return saved(net, folder, net.CombinedNonMaxSuppression(boxes, scores, *limits, **attrs), 4)


def assert_as_on_cpu(model, device, *calls):
    ours, reference = graphkiln.load(**model, device=device), graphkiln.load(**model, device="cpu")
    [runner] = ours.executor.runners
    for inputs in calls:
        assert runner.program_for(list(inputs.values()))[0], "it ran on the CPU"
        for got, want in zip(ours.run(inputs).values(), reference.run(inputs).values(), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def scattered(random, *shape):
    """On a coarse grid, so that some have no area, some are flipped, and many overlaps are just at a threshold."""
    corners = random.integers(-1, 9, (*shape, 2))
    return np.float32(np.concatenate([corners, corners + random.integers(-1, 5, (*shape, 2))], -1) / 10)


def detections(pictures, count, lists, classes, seed=0):
    """With many equal scores, and with odd numbers among the scores and the corners."""
    random = np.random.default_rng(seed)
    boxes = scattered(random, pictures, count, lists)
    scores = np.float32(random.integers(-20, 40, (pictures, count, classes)) / 40)
    for odd in (np.nan, np.inf, -np.inf, -0.0):
        for array in (boxes, scores):
            array.flat[random.integers(0, array.size, 2)] = odd
    return {"boxes": boxes, "scores": scores}


@pytest.fixture
def few_lanes(monkeypatch):
    """So that short rows take many turns, as long ones do."""
    monkeypatch.setattr(selection, "MOST_LANES", 32)
    monkeypatch.setattr(selection, "MOST_AT_A_TIME", 8)


@on_every_device
@pytest.mark.parametrize(
    ("lists", "limits", "attrs"),
    [
        (1, (20, 30, 0.5, 0.0), {}),
        (3, (2, 9, 0.25, 0.5), {"clip_boxes": False}),
        (1, (3, 50, 1.0, 0.9), {"pad_per_class": True}),
        (3, (200, 70, 0.0, -np.inf), {}),
        (1, (4, 1, 0.5, np.inf), {}),
        (1, (40, 12, 0.0, -np.inf), {}),
    ],
)
def test_combined_suppression(tmp_path, device, lists, limits, attrs, few_lanes):
    assert_as_on_cpu(combined(tmp_path, 3, lists, *limits, **attrs), device, detections(2, 75, lists, 3))


@on_every_device
def test_a_survivor_is_found_behind_any_number_of_better_boxes(tmp_path, device):
    boxes = np.tile(np.float32([0, 0, 0.5, 0.5]), (1, 2200, 1, 1))
    boxes[0, 7] += 0.5
    scores = np.random.default_rng(0).uniform(0.5, 1, (1, 2200, 1)).astype(np.float32)
    scores[0, 7] = 0.1
    assert_as_on_cpu(combined(tmp_path, 1, 1, 5, 5, 0.5, 0.0), device, {"boxes": boxes, "scores": scores})


@on_every_device
def test_a_suppressed_box_suppresses_nothing(tmp_path, device):
    starts = np.arange(70, dtype=np.float32).reshape(1, -1, 1, 1)
    chain = {"boxes": starts * np.float32([0, 1, 0, 1]) + np.float32([0, 0, 1, 4]), "scores": 100 - starts[..., 0]}
    assert_as_on_cpu(combined(tmp_path, 1, 1, 50, 50, 0.5, 0.0, clip_boxes=False), device, chain)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cuda-library"])
@pytest.mark.parametrize("count", [10_647, 49_104])
def test_every_candidate_of_a_real_detector_is_live(tmp_path, device, count):
    tied = detections(2, count, 1, 80)
    distinct = tied | {"scores": np.random.default_rng(0).random(tied["scores"].shape, np.float32)}
    assert_as_on_cpu(combined(tmp_path, 80, 1, 100, 100, 0.5, 0.0), device, tied, distinct)


@pytest.mark.parametrize("lists", [1, 2])
def test_pictures_share_a_bucket(tmp_path, device, lists):
    model = combined(tmp_path, 2, lists, 3, 4, 0.5, 0.5)
    calls = [detections(pictures, 9, lists, 2, seed=pictures) for pictures in (10, 9)]
    assert_as_on_cpu(model, device, *calls)
    [runner] = graphkiln.load(**model, device=device).executor.runners
    assert len({runner.program_for(list(inputs.values()))[0] for inputs in calls}) == 1


def test_no_boxes_give_no_detections(tmp_path, device):
    nothing = {"boxes": np.zeros((2, 0, 1, 4), np.float32), "scores": np.zeros((2, 0, 3), np.float32)}
    *padded, counts = graphkiln.load(**combined(tmp_path, 3, 1, 2, 5, 0.5, 0.5), device=device).run(nothing).values()
    assert counts.tolist() == [0, 0] and all(each.shape[:2] == (2, 5) and not each.any() for each in padded)


@on_every_device
@pytest.mark.parametrize(("op", "more", "outputs"), [("V4", [], 2), ("V5", [0.0], 3)])
def test_padded_suppression(tmp_path, device, op, more, outputs):
    net = Net()
    operands = net.input("boxes", None, 4), net.input("scores", None), 40, 0.3, 0.1, *more
    node = getattr(net, f"NonMaxSuppression{op}")(*operands, pad_to_max_output_size=True)
    calls = [{name: each[0, :, 0] for name, each in detections(1, count, 1, 1).items()} for count in (20, 300)]
    assert_as_on_cpu(saved(net, tmp_path, node, outputs), device, *calls)


def test_padded_suppression_has_fixed_shapes_for_tensorrt_too(tmp_path):
    net = Net()
    operands = net.input("boxes", None, 4), net.input("scores", None), 40, 0.3, 0.1, 0.0
    model = saved(net, tmp_path, net.NonMaxSuppressionV5(*operands, pad_to_max_output_size=True), 3)
    graph = graphkiln.load(**model, device="cpu").model.graph
    arrays, rewritten = [each[0, :, 0] for each in detections(1, 60, 1, 1).values()], in_dialect(graph)
    assert all(node.op_type != "NonMaxSuppression" for node in rewritten)
    for got, want in zip(Executor(rewritten, None)(arrays), Executor(graph, None)(arrays), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_suppression_that_is_not_padded_says_how_to_reach_the_gpu(tmp_path, device):
    net = Net()
    node = net.NonMaxSuppressionV4(net.input("boxes", None, 4), net.input("scores", None), 40, 0.3, 0.1)
    placements = graphkiln.load(**saved(net, tmp_path, node, 2), device=device).executor.plan.placements
    [placement] = (each for node, each in placements.items() if node.op_type == "NonMaxSuppression")
    assert placement.where == "cpu" and "pad_to_max_output_size" in placement.why


def detector(folder):
    net = Net()
    features = net.Relu(net.conv(net.input("image", None, 3, 3, 3), 3, 8, size=1))
    boxes = net.Reshape(net.Sigmoid(net.conv(features, 8, 4, size=1)), [-1, 9, 1, 4])
    scores = net.Reshape(net.Sigmoid(net.conv(features, 8, 3, size=1)), [-1, 9, 3])
    node = net.CombinedNonMaxSuppression(boxes, scores, 4, 8, 0.3, 0.5)
    return net.save(folder / "model.pb", boxes=boxes, scores=scores, **{f"y{at}": f"{node}:{at}" for at in range(4)})


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_saved_detector_is_one_segment(tmp_path, device, precision):
    images = {"image": np.random.default_rng(0).standard_normal((2, 3, 3, 3), np.float32)}
    options = {"device": "cpu", "target": "cuda", "precision": precision, "samples": [images], "force": True}
    graphkiln.build(**detector(tmp_path), **options, reference="graph").save(tmp_path / "model.engine")
    engine = graphkiln.load(tmp_path / "model.engine", device=device)
    assert [segment.where for segment in engine.executor.plan.segments] == [device]
    found = engine.run(images)
    reference = graphkiln.load(**combined(tmp_path, 3, 1, 4, 8, 0.3, 0.5), device="cpu")
    for name, want in reference.run({name: found[name] for name in reference.inputs}).items():
        np.testing.assert_array_equal(found[name], want)


@on_every_device
@pytest.mark.parametrize(("shape", "k"), [((3, 1000), 5), ((2, 2, 7), 7), ((2500,), 150), ((4, 1), 1)])
def test_top_k(tmp_path, device, shape, k):
    net = Net()
    model = saved(net, tmp_path, net.TopKV2(net.input("x", *shape), k), 2)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    odd = np.random.default_rng(0).choice(np.float32([0.0, -0.0, -np.inf, np.inf, 1e-30, -1]), shape)
    assert_as_on_cpu(model, device, {"x": x}, {"x": x.round()}, {"x": odd})


@pytest.mark.parametrize("target", [AMPERE, HOPPER], ids=lambda target: target.name)
def test_kernels_compile_without_a_gpu(tmp_path, target):
    from graphkiln.runtime.cuda.device.compiler import compile_all

    graph = graphkiln.load(**combined(tmp_path, 80, 1, 100, 100, 0.5, 0.5), device="cpu").model.graph
    groups = fuse(specialise(graph, [(1, 3000, 1, 4), (1, 3000, 80)], target)).groups
    [group] = (each for each in groups if each.kind == Kind.SELECTION)
    for binary in compile_all(tactics_for(group, target)[0].kernels):
        assert not isinstance(binary, str), binary
