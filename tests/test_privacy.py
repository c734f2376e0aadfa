import os
import subprocess
import sys


def test_onnx_runtimes_telemetry_is_off_before_it_is_imported():
    code = "import graphkiln, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).split() == [b"1", b"False"]
