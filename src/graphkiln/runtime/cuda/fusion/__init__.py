"""Decide which nodes share a kernel, and where each tensor that leaves a kernel is stored."""

from graphkiln.runtime.cuda.fusion.frames import Frame
from graphkiln.runtime.cuda.fusion.fuser import Fused, fuse
from graphkiln.runtime.cuda.fusion.groups import Group, Kind

__all__ = ["Frame", "Fused", "Group", "Kind", "fuse"]
