"""Stage 8: the engine that users hold, the pipeline that builds it, and its file."""

from graphkiln.engine.building import build, check
from graphkiln.engine.engine import Engine
from graphkiln.engine.pipeline import load
from graphkiln.ops.fallback import load_op_library
from graphkiln.verify import Thresholds

__all__ = ["Engine", "Thresholds", "build", "check", "load", "load_op_library"]
