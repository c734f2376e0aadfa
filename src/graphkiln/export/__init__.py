"""Write a verified model for other runtimes: ONNX Runtime, TensorRT, Triton and TensorFlow itself."""

from graphkiln.export.exporting import FORMATS, Exported, export

__all__ = ["FORMATS", "Exported", "export"]
