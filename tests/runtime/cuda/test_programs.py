"""Programs in use: buckets, threads, bad data, new shapes, and saved engines."""

import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_ir import DataType

import graphkiln
from graphkiln.engine.bench import measure
from graphkiln.errors import DeviceError, InputError
from graphkiln.ir.values import HOST
from graphkiln.runtime.cuda import runner as runner_module
from graphkiln.runtime.cuda.tuning import Tuner
from graphkiln.runtime.devices import open_accelerator
from graphkiln.runtime.executor import Executor
from tests.runtime.cuda.blocks import Net
from tests.support.answers import assert_same
from tests.support.paths import EXAMPLES
from tests.support.pictures import photo, saved

MODEL = EXAMPLES / "models" / "shapes_tf1"


def on_both(function, device):
    graph = (net := Net()).finish([function(net)])
    return Executor(graph, open_accelerator(device, "fp32")), Executor(graph, None)


def perceptron(net):
    return net.Softmax(net.dense(net.Relu(net.dense(net.given(1, 6), 9)), 3), axis=-1)


def rows(count, seed=0):
    return [np.random.default_rng(seed).standard_normal((count, 6), np.float32)]


def pictures(count):
    return {"picture": np.random.default_rng(count).random((count, 8, 8), np.float32)}


@pytest.fixture
def tunings(monkeypatch):
    """The thread of each call of the tuner."""
    threads, choose = [], Tuner.choose
    monkeypatch.setattr(Tuner, "choose", lambda *args: threads.append(threading.current_thread()) or choose(*args))
    return threads


def test_batches_share_a_bucket_and_never_each_others_rows(device, tunings):
    ours, reference = on_both(perceptron, device)
    for seed, count in enumerate([10, 2, 10, 12, 9]):
        assert_same(*ours(rows(count, seed)), *reference(rows(count, seed)))
    assert len(tunings) == 2


def test_a_batch_whose_rows_mix_is_not_padded(device):
    ours, reference = on_both(lambda net: net.Sub(x := perceptron(net), net.ReduceMean(x, [0])), device)
    for count in (6, 5):
        assert_same(*ours(rows(count)), *reference(rows(count)))


def test_sibling_layers_that_end_in_integers(device):
    def towers(net):
        x = net.given(1, 6)
        return net.Add(*(net.Cast(net.dense(x, 8), to=int(DataType.INT32)) for _ in range(2)))

    ours, reference = on_both(towers, device)
    np.testing.assert_array_equal(*ours(rows(2)), *reference(rows(2)))


def test_threads_each_get_their_own_answer(device):
    ours, reference = on_both(perceptron, device)
    calls = [rows(1 + seed % 3, seed) for seed in range(1000 if device == "cuda" else 16)]
    with ThreadPoolExecutor(16) as pool:
        for call, answers in zip(calls, pool.map(ours, calls), strict=True):
            assert_same(*answers, *reference(call))


def test_large_and_strided_arrays_are_copied_whole(device):
    ours, reference = on_both(lambda net: net.Neg(net.given(1, 700_001)), f"{device}-library")
    x = np.random.default_rng(0).random((5, 700_001), np.float32)
    for given in (x, x[::-1], x[:2], x[:4:2]):
        np.testing.assert_array_equal(*ours([given]), *reference([given]))


def test_a_padded_input_that_goes_up_directly_between_two_that_are_staged(device):
    ours, reference = on_both(
        lambda net: net.Mul(net.Sub(net.given(1, 1), net.given(1, 30_001)), net.given(1, 1)), f"{device}-library"
    )
    call = [np.random.default_rng(seed).random((5, size), np.float32) for seed, size in enumerate([1, 30_001, 1])]
    np.testing.assert_array_equal(*ours(call), *reference(call))


@pytest.mark.parametrize("kernels", ["", "-library"])
def test_bad_data_is_refused_and_leaves_no_trace(device, kernels):
    def lookup(net):
        net.origin, ids = "lookup", net.given(1, 2, high=3)
        return net.Gather(net.weight(4, 3), net.Div(net.constant(6, np.int32), ids))

    ours, reference = on_both(lookup, device + kernels)
    good = np.full((5, 2), 3, np.int32)  # it is padded, and zeros there would fail
    for bad, fault in [(0, "an integer is divided by zero"), (1, "an index is out of range")]:
        with pytest.raises(InputError, match=f"Node 'lookup' fails: {fault}"):
            ours([np.where(np.eye(5, 2), bad, good).astype(np.int32)])
        assert_same(*ours([good]), *reference([good]))


def tinted(net):
    tint, file = net.given(1, 3), net.input(np.dtype(object), ())
    options = {"formats": "JPEG PNG", "frames": "only", "channels": 3, "dtype": "uint8"}
    [x] = net.emit("DecodeImage", [file], options, types=[(np.dtype(np.uint8), [None, None, 3])], domain=HOST)
    x = net.Transpose(net.cast(net.Unsqueeze(x, [0]), np.float32), perm=[0, 3, 1, 2])
    x = net.Resize(x, None, None, [1, 3, 19, 23], mode="linear", coordinate_transformation_mode="half_pixel")
    return net.Conv(net.Mul(x, net.reshape(tint, [1, 3, 1, 1])), np.eye(3, dtype=np.float32)[..., None, None])


@pytest.mark.parametrize("kernels", ["", "-library"])
def test_threads_each_get_their_own_picture_beside_another_input(device, kernels):
    ours, reference = on_both(tinted, device + kernels)
    assert ours.plan.segments[0].sampling
    sizes = np.random.default_rng(0).integers(1, 300, (200 if device == "cuda" else 6, 2))
    files = (saved(photo(*size), "JPEG" if size[0] % 3 else "PNG") for size in sizes)
    calls = [[rows(1, seed)[0][:, :3], np.array(file, object)] for seed, file in enumerate(files)]
    with ThreadPoolExecutor(8) as pool:
        for call, answers in zip(calls, pool.map(ours, calls), strict=True):
            assert_same(*answers, *reference(call))


def test_a_damaged_file_shows_nothing_of_the_one_before(device):
    ours, reference = on_both(tinted, device)
    white, whole = np.ones((1, 3), np.float32), saved(photo(200, 300), "JPEG")
    for damaged in (whole[:5000] + whole[-2:], whole[:5000] + whole[-2:] + whole[5002:]):
        ours([white, np.array(saved(photo(200, 300, seed=2), "JPEG"), object)])
        call = [white, np.array(damaged, object)]
        assert_same(*ours(call), *reference(call))
    # A warning, for stray bytes, and then an error, for a second header.
    scans = saved(photo(200, 300), "JPEG", progressive=True)
    last = scans.rindex(b"\xff\xda")
    for executor in (ours, reference):
        with pytest.raises(InputError, match="damaged"):
            executor([white, np.array(scans[:last] + b"stray bytes here\xff\xc0" + scans[last + 2 :], object)])


def test_an_empty_batch(device):
    ours, _ = on_both(perceptron, device)
    assert ours(rows(0))[0].shape == (0, 3)


def test_in_service_a_new_shape_is_tuned_in_the_background(device, tunings):
    ours, reference = on_both(lambda net: net.Tanh(net.dense(net.given(1, 6), 11)), device)
    ours.accelerator.enter_service()
    deadline = time.monotonic() + 120
    while not tunings and time.monotonic() < deadline:
        assert_same(*ours(rows(3)), *reference(rows(3)))
    ours.runners[0].program_for(rows(3))
    assert_same(*ours(rows(3)), *reference(rows(3)))
    assert [thread.name for thread in tunings] == ["graphkiln-tuner"]


def test_work_in_the_background_does_not_hold_up_the_exit():
    script = """if True:
        import threading, time
        from joblib.externals import loky
        from graphkiln.runtime.cuda import background

        def work():
            results = background.mapped(loky.get_reusable_executor(1), time.sleep, [0, 200])
            next(results)
            started.set()
            next(results, None)

        started = threading.Event()
        background.start(work)
        started.wait()
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=100).returncode == 0


def test_the_number_of_programs_is_bounded(device, tunings, monkeypatch):
    monkeypatch.setattr(runner_module, "MOST_SHAPES", 2)
    ours, reference = on_both(perceptron, f"{device}-library")
    for count in (1, 2, 3, 3, 2, 1):
        assert_same(*ours(rows(count)), *reference(rows(count)))
    assert len(tunings) == 4


def test_bench_shows_each_kernel_against_its_floor(device):
    timing = measure(graphkiln.load(MODEL, device=f"{device}-library"), pictures(1), 0)
    [step] = timing.steps
    assert "Conv Add Relu" in [kernel.ops for kernel in step.kernels]
    assert all(kernel.ms > 0 and kernel.floor_ms > 0 for kernel in step.kernels)
    assert "'network_1/conv0/Conv2D': Conv Add Relu" in str(timing)


@pytest.mark.gpu
def test_a_saved_engine_needs_no_compiler_and_no_tuner(tmp_path, monkeypatch):
    from graphkiln.runtime.cuda.device import gpu

    engine = graphkiln.build(MODEL, device="cuda", precision="fp16", shapes={"picture": "1..8x8x8"})
    engine.save(tmp_path / "model.engine")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    monkeypatch.setattr(gpu, "compile_all", None)
    monkeypatch.setattr(Tuner, "seconds", None)
    loaded = graphkiln.load(tmp_path / "model.engine", device="cuda")
    for count in (1, 5, 8):
        np.testing.assert_array_equal(*loaded.run(pictures(count)).values(), *engine.run(pictures(count)).values())


@pytest.mark.gpu
def test_an_engine_from_another_card_is_tuned_again(tmp_path, monkeypatch, caplog):
    from graphkiln.runtime.cuda.device import gpu

    with monkeypatch.context() as patch:
        patch.setattr(gpu, "Target", lambda name, *args, real=gpu.Target, **more: real("Another card", *args, **more))
        graphkiln.build(MODEL, device="cuda", precision="fp32").save(tmp_path / "model.engine")
    with caplog.at_level(logging.WARNING):
        loaded = graphkiln.load(tmp_path / "model.engine", device="cuda")
    loaded.prepare()
    assert "tuned on Another card" in caplog.text
    assert_same(*loaded.run(pictures(1)).values(), *graphkiln.load(MODEL, device="cpu").run(pictures(1)).values())


@pytest.mark.gpu
def test_running_out_of_memory_fails_that_call_alone():
    def outer_product(net):
        x = net.ReduceSum(net.given(1, 6), [1])
        square = net.MatMul(x, net.Transpose(x, perm=[1, 0]))
        return net.MatMul(square, x)

    ours, reference = on_both(outer_product, "cuda-library")
    with pytest.raises(DeviceError, match="out of memory"):
        ours(rows(500_000))
    assert_same(*ours(rows(3)), *reference(rows(3)))
