"""Stage 7: the engine that users hold, the pipeline that builds it, and its file."""

from graphkiln.engine.engine import Engine
from graphkiln.engine.pipeline import build, load

__all__ = ["Engine", "build", "load"]
