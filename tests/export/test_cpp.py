import os
import subprocess

import numpy as np
import pytest

import graphkiln
from graphkiln.export import export
from tests.support import nets
from tests.support.paths import EXAMPLES

PREFIX = os.environ.get("ONNXRUNTIME_PREFIX")


@pytest.mark.skipif(not PREFIX, reason="ONNXRUNTIME_PREFIX does not name a folder with ONNX Runtime's C++ library")
def test_int8_needs_no_python(tmp_path):
    folders = [f"-I{PREFIX}/include/onnxruntime/core/session", f"-I{PREFIX}/include/onnxruntime", f"-L{PREFIX}/lib"]
    program, source = tmp_path / "run_onnx", EXAMPLES / "cpp/run_onnx.cpp"
    subprocess.run(["c++", source, *folders, f"-Wl,-rpath,{PREFIX}/lib", "-lonnxruntime", "-o", program], check=True)
    model, x = nets.towers(tmp_path / "model.pb"), nets.images(5, seed=1)
    exact = graphkiln.load(**model, device="cpu").run({"image": x})["y"]
    for target in ("cuda", "cpu"):
        engine = graphkiln.build(**model, device="cpu", target=target, precision="int8", samples=nets.images(64))
        engine.save(tmp_path / "m.engine")
        export(tmp_path / "m.engine", tmp_path / "m.onnx", "onnx")
        command = [program, tmp_path / "m.onnx", *map(str, x.shape)]
        got = np.frombuffer(subprocess.check_output(command, input=x.tobytes()), np.float32).reshape(5, 10)
        want = engine.run({"image": x})["y"]
        assert nets.relative_error(got, want) < nets.relative_error(exact, want) / 2
