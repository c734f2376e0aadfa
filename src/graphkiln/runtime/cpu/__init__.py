"""The CPU back end: ONNX Runtime."""

from graphkiln.runtime.cpu.runner import CpuRunner

__all__ = ["CpuRunner"]
