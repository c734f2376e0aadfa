"""How many threads this process can keep busy. In a container, that is often far fewer than the machine has cores."""

import functools
import math
import os
from pathlib import Path

_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # microseconds of CPU time, or "max", and the period that they are for


@functools.cache
def usable_cores() -> int:
    """Physical ones, as two threads of a core share its vector units."""
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = _QUOTA.read_text().split() if os.access(_QUOTA, os.R_OK) else ("max", "")
    granted = allowed if quota == "max" else math.ceil(int(quota) / int(period))
    return min(allowed, granted, psutil.cpu_count(logical=False) or allowed)
