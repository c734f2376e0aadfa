"""Run an export in the runtime that it is for, and compare it with the engine that it was made from."""

from collections.abc import Iterable

from graphkiln.errors import VerificationError, counted
from graphkiln.ir import Model
from graphkiln.runtime.backend import Runner
from graphkiln.samples import Arrays, Batch
from graphkiln.verify import Thresholds
from graphkiln.verify.reference import Reference
from graphkiln.verify.subject import Subject
from graphkiln.verify.trials import Trials


class Proof:
    def __init__(
        self,
        model: Model,
        batches: Iterable[Batch],
        precision: str,
        thresholds: Thresholds,
        *,
        on_probes: bool,
        force: bool,
    ) -> None:
        self.model, self.precision, self._force = model, precision, force
        self.trials = Trials(Reference(Subject(model, {}), "the engine"), batches, thresholds, on_probes=on_probes)

    def __call__(self, runtime: str, run: Runner) -> list[str]:
        """Lines for the user. Raises `VerificationError` where the answers differ."""
        verdict = self.trials.judge(_Foreign(self.model, run), self.precision, runtime)
        basis = counted(range(self.trials.count), "probe" if self.trials.on_probes else "sample")
        if not verdict.measures:
            return self.failed(f"Nothing could be compared in {runtime}, on {basis}. Give --samples.")
        if verdict.failures:
            failures = "; ".join(map(str, verdict.failures))
            return self.failed(f"In {runtime}, the export does not give the engine's answers on {basis}: {failures}.")
        return [f"Verified in {runtime} against the engine, on {basis}:", *(f"  {each}" for each in verdict.measures)]

    def failed(self, reason: str) -> list[str]:
        if not self._force:
            raise VerificationError(f"{reason}\nNothing was written. To write it all the same, use --force.")
        return [f"NOT VERIFIED. {reason}"]


class _Foreign(Subject):
    def __init__(self, model: Model, run: Runner) -> None:
        super().__init__(model, {})
        self._run = run

    def run(self, inputs: Arrays) -> Arrays:
        return dict(zip(self.outputs, self._run(self.model.signature.arrange(inputs)), strict=True))
