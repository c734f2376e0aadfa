"""An ONNX file, verified in an ONNX Runtime session with the settings that anyone's program would have."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
from onnx_ir import DataType

from graphkiln.errors import InputError
from graphkiln.export.proof import Proof
from graphkiln.ir import sessions
from graphkiln.ir.standard import write_onnx
from graphkiln.runtime.cpu.kernel_gaps import runnable

_RUNTIME = f"ONNX Runtime {onnxruntime.__version__}"


def write(proof: Proof, path: Path, *, for_gpu: bool) -> list[str]:
    """For the CPU, each op that ONNX Runtime lacks or gets wrong there is written another way."""
    model = proof.model
    mended = replace(model, graph=runnable(model.graph))
    write_onnx(model if for_gpu else mended, path)
    values = (value for node in model.graph.all_nodes() for value in node.outputs)
    if not for_gpu or all(value.dtype != DataType.BFLOAT16 for value in values):
        return _verified(proof, path)
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(mended, copy := Path(folder, path.name))
        note = "ONNX Runtime has no bfloat16 kernels for the CPU, so it ran a copy with casts around those ops."
        return [*_verified(proof, copy), note]


def _verified(proof: Proof, path: Path) -> list[str]:
    try:
        session = onnxruntime.InferenceSession(path, sessions.quiet_options(), ["CPUExecutionProvider"])
    except sessions.FAILURES as error:
        return proof.failed(f"{_RUNTIME} cannot load the export on the CPU ({error}). Try --target cpu.")

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return sessions.run(session, arrays)
        except sessions.FAILURES as error:
            raise InputError(str(error)) from None

    return proof(_RUNTIME, run)
