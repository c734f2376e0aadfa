"""Make programs: at once while an engine is being prepared, and in the background once it is in service."""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence

from onnx_ir import Graph

from graphkiln.errors import GraphkilnError
from graphkiln.ir.replay import Known
from graphkiln.runtime.backend import is_preparing
from graphkiln.runtime.cuda import background
from graphkiln.runtime.cuda.device.interface import Device
from graphkiln.runtime.cuda.fusion import Fused, fuse
from graphkiln.runtime.cuda.kernels.checks import number_checks
from graphkiln.runtime.cuda.kernels.plain import plain_tactic
from graphkiln.runtime.cuda.memory import Memory
from graphkiln.runtime.cuda.program import Program
from graphkiln.runtime.cuda.rules import specialise
from graphkiln.runtime.cuda.store import Store
from graphkiln.runtime.cuda.tuning import Tuner

_LONGEST_QUEUE = 16

log = logging.getLogger(__name__)


class Workshop:
    def __init__(self, device: Device, store: Store) -> None:
        self._device, self.memory = device, Memory(device)
        self.tuner = Tuner(device, self.memory, store)
        self.is_in_service = False
        self._jobs: dict[Hashable, Callable[[], None]] = {}
        self._lock = threading.Lock()

    @property
    def may_wait(self) -> bool:
        """Whether the present call may wait for the compiler and the tuner."""
        return not self.is_in_service or is_preparing.get()

    def fused(self, graph: Graph, known: Sequence[Known]) -> Fused:
        fused = fuse(specialise(graph, known, self._device.target))
        number_checks(fused.groups)
        return fused

    def program(self, graph: Graph, known: Sequence[Known], *, hurry: bool) -> tuple[Program, bool]:
        """With whether it is the tuned one. In a `hurry`, that is so only if tuning was done before."""
        fused = self.fused(graph, known)
        tuned = self.tuner.recall(fused) if hurry else self.tuner.choose(fused)
        tactics = tuned or [plain_tactic(group, self._device.target) for group in fused.groups]
        return Program(fused, tactics, self._device, self.memory), tuned is not None

    def later(self, key: Hashable, job: Callable[[], None]) -> None:
        """A job that finds the queue full is dropped. Its shape's next call offers it again."""
        with self._lock:
            if key not in self._jobs and len(self._jobs) < _LONGEST_QUEUE:
                self._jobs[key] = job
                if len(self._jobs) == 1:
                    background.start(self._work)

    def _work(self) -> None:
        while True:
            background.leave_if_exiting()
            with self._lock:
                key, job = next(iter(self._jobs.items()))
            try:
                job()
            except Exception as error:
                background.leave_if_exiting()
                is_known = isinstance(error, GraphkilnError)
                log.warning("A new shape stays on PyTorch's kernels for now. %s", error, exc_info=not is_known)
            with self._lock:
                del self._jobs[key]
                if not self._jobs:
                    return
