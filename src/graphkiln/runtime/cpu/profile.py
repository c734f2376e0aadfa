"""How long each node of a segment takes in ONNX Runtime."""

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx_ir import Graph

from graphkiln.runtime.cpu.runner import CpuRunner

_CALLS = 5


def node_ms(graph: Graph, arrays: Sequence[np.ndarray]) -> Counter[str]:
    """By TensorFlow node, from each kernel's fastest call."""
    with tempfile.TemporaryDirectory() as folder:
        runner = CpuRunner(graph, trace=Path(folder) / "trace")
        for _ in range(_CALLS):
            runner(arrays)
        events = json.loads(runner.end_trace().read_bytes())
    fastest: dict[str, float] = {}
    for event in events:
        if event["name"].endswith("_kernel_time"):
            fastest[event["name"]] = min(event["dur"] / 1000, fastest.get(event["name"], np.inf))
    times = Counter[str]()
    for name, ms in fastest.items():
        times.update({runner.origin_in(name) or "": ms})
    return times
