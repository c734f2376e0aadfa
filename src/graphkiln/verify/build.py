"""Make the engine that was asked for, and refuse it unless it gives the reference's answers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from graphkiln.errors import DeviceError, InputError, VerificationError
from graphkiln.ir import Model
from graphkiln.ir.values import constant_of, operands, origin
from graphkiln.precision import EIGHT_BIT, Calibration, Scheme
from graphkiln.precision.scheme import layer_precisions
from graphkiln.samples import Arrays
from graphkiln.samples.stream import with_rows
from graphkiln.verify.check import Runnable, diagnose
from graphkiln.verify.choice import Choice
from graphkiln.verify.comparison import Kind
from graphkiln.verify.divergence import first_divergence
from graphkiln.verify.measures import ERROR_LIMITS, Measure
from graphkiln.verify.norms import Norms
from graphkiln.verify.page import report_page
from graphkiln.verify.ranges import likely_spans
from graphkiln.verify.reference import Reference
from graphkiln.verify.report import Candidate, Layer, Report
from graphkiln.verify.subject import Subject
from graphkiln.verify.timing import median_ms, timer
from graphkiln.verify.trials import Trials, Verdict
from graphkiln.verify.wishes import Wishes

E = TypeVar("E", bound=Runnable)

_WORTHWHILE = 0.95  # of the time that a more exact plan takes
_HIGHER = {"fp8": ("fp16", "fp32"), "int8": ("fp16", "fp32"), "bf16": ("fp16", "fp32"), "fp16": ("bf16", "fp32")}


@dataclass
class _Attempt(Generic[E]):
    scheme: Scheme
    engine: E
    subject: Subject
    verdict: Verdict
    ms: float | None = None


class Build(Generic[E]):
    """`engine`, `report` and `calibration` are its results."""

    def __init__(
        self, reference: Reference, norms: Norms, choice: Choice, wishes: Wishes, make: Callable[[Scheme], E]
    ) -> None:
        self._reference, self._choice, self._wishes, self._make = reference, choice, wishes, make
        self._notes: list[str] = []
        diagnosis = diagnose(reference.subject, norms, wishes.samples)
        if diagnosis.findings and not wishes.force:
            raise VerificationError(f"The model is not healthy.\n\n{diagnosis} To build it all the same, use --force.")
        self._trials, basis = choice.trials([] if wishes.samples else likely_spans(reference.subject, norms))
        attempts = self._attempts()
        self._chosen = chosen = self._fastest(attempts)
        self._check_labels()
        if chosen.verdict.failures and not wishes.force:
            raise VerificationError(self._refusal(basis))
        self.engine, self.calibration = chosen.engine, self._calibration()
        report = Report(
            chosen.engine.precision,
            chosen.engine.device,
            reference.name,
            basis,
            chosen.verdict.measures,
            diagnosis.findings,
            forced=bool(diagnosis.findings or chosen.verdict.failures),
            layers=_layers(chosen.engine),
            calibrator=chosen.scheme.calibrator if self.calibration else None,
            candidates=[*map(self._candidate, attempts), *choice.rejected]
            if len(attempts) + len(choice.rejected) > 1
            else [],
            weight_bytes=_weight_bytes(chosen.engine.model),
        )
        report = self._with_times(report)
        self.report = replace(report, notes=[*filter(None, [reference.caveat]), *self._all_notes()])

    def page(self, report: Report) -> str:
        chosen, inputs = self._chosen, self._trials.first
        lowered = self._reference.subject
        return report_page(report, chosen.subject, chosen.engine.executor, lowered, inputs, self.calibration)

    def _attempts(self) -> list[_Attempt[E]]:
        first, *others = self._choice.schemes(self._trials)
        attempts = list(map(self._attempt, others))
        has_tf32 = attempts and others[0].precision in ("auto", "tf32") and not attempts[0].verdict.failures
        return attempts if has_tf32 else [self._attempt(first), *attempts]  # FP32 is then not worth compiling

    def _attempt(self, scheme: Scheme) -> _Attempt[E]:
        engine, trials = self._make(scheme), self._trials
        if self._wishes.precision in EIGHT_BIT and (accelerator := engine.executor.accelerator):
            pairs = (node for node in engine.model.graph if node.op_type == "DequantizeLinear")
            if objection := next(filter(None, map(accelerator.objection, pairs)), None):
                raise DeviceError(f"This GPU cannot run {scheme.precision}: {objection}.")
        engine.prepare()
        subject = Subject(engine.model, engine.ranges, engine.executor)
        if trials.on_probes and scheme == self._choice.stored_plan():
            verdict = self._judge_stored_plan(subject, scheme)
        else:
            verdict = trials.judge(subject, engine.precision, str(scheme))
        if not verdict.measures and scheme.precision not in ("auto", "fp32", "tf32"):
            verdict = Verdict(
                [Measure("", f"nothing could be compared, so {scheme} is unproved. Give --samples", None, 0)]
            )
        elif not verdict.failures:
            verdict = replace(verdict, measures=verdict.measures + trials.across_batches(subject, engine.precision))
        return _Attempt(scheme, engine, subject, verdict)

    def _judge_stored_plan(self, subject: Subject, scheme: Scheme) -> Verdict:
        """Its accuracy was shown on samples, which probes cannot repeat. What is left to show is that it runs right."""
        verdict = self._trials.judge(Subject(self._choice.applied(Scheme("fp32")), {}), "fp32", "fp32")
        if verdict.failures:
            return verdict
        on_cpu = Reference(Subject(subject.model, subject.ranges), "the same plan on the CPU")
        same = Trials(on_cpu, self._trials.batches(), self._wishes.thresholds, on_probes=True)
        same.are_few = False
        self._notes.append(
            "The plan comes from the calibration, and passed on held-out samples when that was made. Here the FP32 "
            f"graph was compared with the reference, and the measures above compare the engine with {on_cpu.name}."
        )
        return same.judge(subject, scheme.precision, str(scheme))

    def _fastest(self, attempts: list[_Attempt[E]]) -> _Attempt[E]:
        passing = [each for each in attempts if not each.verdict.failures]
        if len(passing) < 2 or (inputs := self._timed_inputs()) is None:
            return (passing or attempts)[0]
        if self._wishes.for_gpu != self._wishes.on_gpu:
            self._notes.append("The plan is for another device, so the lowest precision that passes was taken.")
            return passing[-1]
        best = passing[0]
        for each, ms in zip(passing, median_ms([timer(each.subject, inputs) for each in passing]), strict=True):
            each.ms = ms
            best = each if ms < _WORTHWHILE * (best.ms or 0) else best
        return best

    def _timed_inputs(self) -> Arrays | None:
        """On a GPU, the largest batch that it is built for."""
        inputs, subject = self._trials.first, self._reference.subject
        if inputs is None or not (self._wishes.on_gpu and subject.ranges and subject.has_rows(inputs)):
            return inputs
        return with_rows(subject.specs, inputs, range(min(each.largest[0] for each in subject.ranges.values())))

    def _with_times(self, report: Report) -> Report:
        could_run = self._chosen.verdict.failing is not None
        if self._wishes.for_gpu != self._wishes.on_gpu:
            self._notes.append(f"The plan is for {self._wishes.target}, so it was verified here but not timed.")
            return report
        if (inputs := self._trials.first) is None or not could_run:
            return report
        ours, theirs = median_ms([timer(self._chosen.subject, inputs), lambda: self._reference.timed(inputs)[1]])
        shapes = {name: list(array.shape) for name, array in inputs.items()}
        return replace(report, timed_shapes=shapes, engine_ms=ours, reference_ms=theirs)

    def _candidate(self, attempt: _Attempt[E]) -> Candidate:
        outcome = "chosen" if attempt is self._chosen else "passes"
        failures = attempt.verdict.failures
        plan = str(attempt.scheme) if attempt.scheme.precision != "auto" else attempt.engine.precision
        return Candidate(plan, f"fails on {failures[0]}" if failures else outcome, attempt.ms)

    def _calibration(self) -> Calibration | None:
        scheme = self._chosen.scheme
        if scheme.precision not in EIGHT_BIT or (calibration := self._choice.calibration) is None:
            return None
        calibration = replace(calibration, calibrator=scheme.calibrator)
        if self._chosen.verdict.failures or self._trials.on_probes:
            return calibration
        others = (
            plan for plan in calibration.plans if (plan.precision, plan.for_gpu) != (scheme.precision, scheme.for_gpu)
        )
        return replace(calibration, plans=[scheme, *others])

    def _check_labels(self) -> None:
        measures = self._chosen.verdict.measures
        is_used = any("accuracy" in each.name or each.value is None for each in measures)
        if self._wishes.labels is not None and not is_used:
            raise InputError("Labels are given, but no output of the model has one class for each sample.")

    def _refusal(self, basis: str) -> str:
        scheme, verdict, precision = self._chosen.scheme, self._chosen.verdict, self._chosen.engine.precision
        lines = [f"The {precision} engine does not give the answers of {self._reference.name}, on {basis}:"]
        lines += [f"  {each}" for each in verdict.failures]
        if verdict.failing is not None:
            limit = self._wishes.thresholds.max_error or ERROR_LIMITS[precision]
            lines.append(first_divergence(self._chosen.subject, self._reference, verdict.failing, limit))
        higher = (each for each in _HIGHER.get(scheme.precision, ["fp32"]) if each == "fp32" or scheme.for_gpu)
        passing = (each for each in higher if self._choice.passes(Scheme(each), self._trials))
        if scheme.precision != "fp32" != precision and (better := next(passing, None)):
            lines.append(f"--precision {better} would pass, and auto with --samples looks for a mixed plan that does.")
        return "\n".join([*filter(None, lines), "No engine was made. To make it all the same, use --force."])

    def _all_notes(self) -> list[str]:
        trials, notes = self._trials, [*self._choice.notes, *self._notes]
        compared = {each.output for each in self._chosen.verdict.measures}
        detected = [name for name, kind in trials.kinds.items() if kind == Kind.DETECTIONS]
        if not trials.count:
            notes.append(f"No probe could be run, since {self._reference.subject.why_no_probes}. Give --samples.")
        elif detected and compared.isdisjoint(detected):
            notes.append("Neither side detected anything, so detections are not verified. Give --samples with objects.")
        return notes + trials.notes


def _layers(engine: Runnable) -> list[Layer]:
    in_float32 = "tf32" if engine.precision == "tf32" else "fp32"
    found = layer_precisions(engine.model.graph).items()
    return [Layer(origin(node), node.op_type, in_float32 if each == "fp32" else each) for node, each in found]


def _weight_bytes(model: Model) -> int:
    values = {value for node in model.graph.all_nodes() for value in operands(node)}
    return sum(array.nbytes for value in values if (array := constant_of(value)) is not None)
