"""Run an export in the runtime that it is for, and compare it with the engine that it was made from."""

from collections.abc import Iterable

from graphkiln.errors import VerificationError, counted
from graphkiln.ir import Model
from graphkiln.runtime.backend import Runner
from graphkiln.samples import Arrays, Batch
from graphkiln.verify import Thresholds
from graphkiln.verify.reference import Reference
from graphkiln.verify.subject import Subject
from graphkiln.verify.trials import Trials, Verdict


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
        self.has_passed = False
        self._basis = counted(range(self.trials.count), "probe" if on_probes else "sample")

    def __call__(self, runtime: str, run: Runner) -> list[str]:
        """Lines for the user. Raises `VerificationError` where the answers differ."""
        verdict = self._verdict(runtime, run)
        if failure := self._failure(runtime, verdict):
            return self.failed(failure)
        self.has_passed = True
        title = f"Verified in {runtime} against the engine, on {self._basis}:"
        return [title, *(f"  {each}" for each in verdict.measures)]

    def failure(self, runtime: str, run: Runner) -> str:
        """For a stand-in, whose success proves nothing of the export."""
        return self._failure(runtime, self._verdict(runtime, run))

    def failed(self, reason: str) -> list[str]:
        if not self._force:
            raise VerificationError(f"{reason}\nNothing was written. To write it all the same, use --force.")
        return [f"NOT VERIFIED. {reason}"]

    def _verdict(self, runtime: str, run: Runner) -> Verdict:
        return self.trials.judge(_Foreign(self.model, run), self.precision, runtime)

    def _failure(self, runtime: str, verdict: Verdict) -> str:
        if not verdict.measures:
            return f"Nothing could be compared in {runtime}, on {self._basis}. Give --samples."
        failures = "; ".join(map(str, verdict.failures))
        return failures and f"In {runtime}, the export does not give the engine's answers on {self._basis}: {failures}."


class _Foreign(Subject):
    def __init__(self, model: Model, run: Runner) -> None:
        super().__init__(model, {})
        self._run = run

    def run(self, inputs: Arrays) -> Arrays:
        return dict(zip(self.outputs, self._run(self.model.signature.arrange(inputs)), strict=True))
