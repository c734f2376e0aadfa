"""Stage 7: the engine that users hold, the pipeline that builds it, and its file."""

from graphkiln.engine.engine import Engine
from graphkiln.engine.pipeline import build, load
from graphkiln.ops.fallback import load_op_library

__all__ = ["Engine", "build", "load", "load_op_library"]
