"""Choose the plans that a build will try, and what they are judged on."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from graphkiln.errors import InputError, counted
from graphkiln.ir import Model
from graphkiln.ir.lineage import name_of
from graphkiln.precision import EIGHT_BIT, Calibration, Scheme
from graphkiln.precision.quantize import Range, tensors_to_calibrate
from graphkiln.precision.stated import without_rounding
from graphkiln.samples import Arrays, Batch
from graphkiln.samples.probes import Span
from graphkiln.verify.calibrate import calibrate
from graphkiln.verify.progress import shown
from graphkiln.verify.reference import Reference
from graphkiln.verify.report import Candidate
from graphkiln.verify.search import Search, layers_in
from graphkiln.verify.subject import Subject
from graphkiln.verify.timing import median_ms, timer
from graphkiln.verify.trials import FEWEST_TO_AGREE, Trials, batch_sizes, probed_batches
from graphkiln.verify.wishes import Wishes

FEWEST_FOR_AUTO = 2 * FEWEST_TO_AGREE
"""Samples. Half of them judge an 8-bit plan, and fewer would show little."""

_MOST_RANKING_SAMPLES = 32
_MOST_RANKING_BYTES = 5_000_000

log = logging.getLogger(__name__)


class Choice:
    def __init__(
        self, model: Model, reference: Reference, wishes: Wishes, stated: Mapping[str, Range], digest: str
    ) -> None:
        """`model` is rewritten and in FP32. `stated` has the ranges of its fake quantisation."""
        self._model, self._reference, self._wishes, self._digest = model, reference, wishes, digest
        graph, self._stated = without_rounding(model.graph, stated)
        self._for_8_bits = Subject(replace(model, graph=graph), reference.subject.ranges)
        self._count = self._counted_samples()
        self.notes: list[str] = []
        self.rejected: list[Candidate] = []
        if wishes.calibration and wishes.calibration.model_sha256 != digest:
            raise InputError(
                "The calibration was made for another model, or other weights. Calibrate again with --samples."
            )
        is_named = wishes.precision in EIGHT_BIT
        if is_named and not (wishes.calibration or stated or self._count > 1):
            raise InputError(
                f"{wishes.precision} needs calibration. Give --samples, with two at the very least, or the file of an "
                "earlier build with --calibration."
            )
        may_choose = wishes.precision == "auto" and self._count >= FEWEST_FOR_AUTO
        self._tries_8_bits = is_named or (may_choose and bool(tensors_to_calibrate(graph)))
        self._calibrates = self._tries_8_bits and self._count > 1 and not wishes.calibration

    @cached_property
    def calibration(self) -> Calibration | None:
        if self._wishes.calibration or not self._tries_8_bits:
            return self._wishes.calibration
        batches = shown(self._calibration_samples(), "Calibrating", self._count // 2) if self._calibrates else ()
        return calibrate(self._for_8_bits, batches, self._stated, self._digest)

    def trials(self, spans: Sequence[Span]) -> tuple[Trials, str]:
        """Also says what they are."""
        trials, noun = self._trials(spans)
        trials.are_few &= not (self._wishes.calibration and self._wishes.calibration.plans)  # more have judged it
        return trials, counted(range(trials.count), noun)

    def _trials(self, spans: Sequence[Span]) -> tuple[Trials, str]:
        wishes, subject = self._wishes, self._reference.subject
        if wishes.samples:
            batches = wishes.samples.batches(batch_sizes(subject), "held out" if self._calibrates else None)
            trials = Trials(self._reference, batches, wishes.thresholds, on_probes=False, labels=wishes.labels)
            return trials, "held-out sample" if self._calibrates else "sample"
        if self.calibration:  # which says what the inputs are like
            known = filter(None, (self.calibration.ranges.get(name_of(value)) for value in self._model.graph.inputs))
            spans = [Span(*each["max"], ids=2) for each in itertools.islice(known, 1)] or spans
        trials = Trials(self._reference, probed_batches(subject, spans), wishes.thresholds, on_probes=True)
        return trials, "probe"

    def applied(self, scheme: Scheme) -> Model:
        return self._search(scheme).applied(scheme)

    def stored_plan(self) -> Scheme | None:
        """One that passed when the calibration was made, and that suits this build."""
        wishes = self._wishes
        for plan in wishes.calibration.plans if wishes.calibration else ():
            is_asked = wishes.precision in ("auto", plan.precision) and wishes.calibrator in (None, plan.calibrator)
            if is_asked and (plan.for_gpu == wishes.for_gpu or plan.precision == wishes.precision == "fp8"):
                return plan
        return None

    def schemes(self, trials: Trials) -> list[Scheme]:
        """The most exact goes first."""
        wishes, stored = self._wishes, self.stored_plan()
        if stored and (wishes.precision != "auto" or not wishes.samples):
            return [stored]
        if wishes.precision != "auto":
            return [self._named(wishes.precision)]
        if wishes.calibration and not wishes.samples:
            raise InputError(
                f"The calibration has no plan that passed for the {'GPU' if wishes.for_gpu else 'CPU'}. "
                "Give --samples to search for one, or ask for --precision int8."
            )
        if not wishes.samples:
            return [Scheme("fp32"), Scheme("auto")] if wishes.on_gpu else [Scheme("auto")]
        return [Scheme("fp32"), *self._searched(trials, stored)]

    def passes(self, scheme: Scheme, trials: Trials) -> bool:
        """On the CPU."""
        subject = Subject(self.applied(scheme), self._reference.subject.ranges)
        verdict = trials.judge(subject, scheme.precision, str(scheme))
        log.info("%s: %s", scheme, f"fails on {verdict.failures[0]}" if verdict.failures else "passes")
        return bool(verdict.measures) and not verdict.failures

    def _named(self, precision: str) -> Scheme:
        scheme = Scheme(precision, self._wishes.for_gpu)
        if precision not in EIGHT_BIT:
            return scheme
        if not layers_in(self.applied(scheme).graph, precision):
            raise InputError(
                f"No layer of this model can run in {precision}. That takes a float32 convolution or matrix product "
                "with constant weights, outside any loop or branch, whose input has a calibrated range."
            )
        return self._calibrated(scheme)

    def _calibrated(self, scheme: Scheme) -> Scheme:
        if self._wishes.calibrator:
            return replace(scheme, calibrator=self._wishes.calibrator)
        if not self._wishes.samples and self.calibration:
            return replace(scheme, calibrator=self.calibration.calibrator)
        return self._search(scheme).with_best_calibrator(scheme)

    def _searched(self, trials: Trials, stored: Scheme | None) -> Iterator[Scheme]:
        def passes(scheme: Scheme) -> bool:
            """Of many plans, one may pass on the held-out half by luck. So it must pass on the other half too."""
            is_split = self._calibrates and scheme.precision in EIGHT_BIT
            return self.passes(scheme, trials) and (not is_split or self.passes(scheme, self._other_half))

        def found(scheme: Scheme) -> Scheme | None:
            passing = self._search(scheme).first_that_passes(scheme, passes)
            if passing is None:
                self.rejected.append(Candidate(scheme.precision, "fails, even with half of its layers moved up"))
            return passing

        narrow, eight = None, Scheme("int8", self._wishes.for_gpu)
        if self._wishes.for_gpu:
            yield from [Scheme("tf32")] * self._wishes.on_gpu
            narrow = found(Scheme("fp16")) or found(Scheme("bf16"))
            yield from filter(None, [narrow])
        if stored:
            yield stored
        elif not self._tries_8_bits:
            if self._count < FEWEST_FOR_AUTO:
                self.notes.append(f"With {FEWEST_FOR_AUTO} samples or more, 8 bits would be tried too.")
        elif self._may_gain(eight, trials.first):
            in_float = layers_in(self._model.graph, "fp32") if not narrow or narrow.precision != "fp16" else narrow.wide
            eight = replace(eight, wide=tuple(in_float) if self._wishes.for_gpu else ())
            passing = found(self._calibrated(eight))
            if not passing and self._wishes.for_gpu:
                passing = found(self._calibrated(replace(eight, precision="fp8")))
            yield from filter(None, [passing])

    def _may_gain(self, scheme: Scheme, inputs: Arrays | None) -> bool:
        """On the CPU this is quickly known, and saves a long search."""
        model = self.applied(scheme)
        if not layers_in(model.graph, scheme.precision):
            return False
        if self._wishes.for_gpu or inputs is None:
            return True
        before, after = median_ms([timer(Subject(each, {}), inputs) for each in (self._model, model)])
        if after >= before:
            self.rejected.append(Candidate(scheme.precision, "no faster", after))
        return after < before

    def _search(self, scheme: Scheme) -> Search:
        return self._search_in_8_bits if scheme.precision in EIGHT_BIT else self._search_in_floats

    @cached_property
    def _other_half(self) -> Trials:
        subject, wishes = self._reference.subject, self._wishes
        batches = wishes.samples.batches(batch_sizes(subject), "calibration") if wishes.samples else ()
        return Trials(Reference(subject), batches, wishes.thresholds, on_probes=False, labels=wishes.labels)

    @cached_property
    def _search_in_8_bits(self) -> Search:
        return Search(self._for_8_bits.model, self._ranking_calls, self.calibration)

    @cached_property
    def _search_in_floats(self) -> Search:
        return Search(self._model, self._ranking_calls)

    @cached_property
    def _ranking_calls(self) -> list[Arrays]:
        """A few, spread over all."""
        calls, size = [], 0
        stride = max(self._count // 2 // _MOST_RANKING_SAMPLES, 1)
        for batch in itertools.islice(self._calibration_samples(), 0, stride * _MOST_RANKING_SAMPLES, stride):
            calls.append(batch.inputs)
            size += sum(array.nbytes for array in batch.inputs.values())
        return calls[:: size // _MOST_RANKING_BYTES + 1]

    def _calibration_samples(self) -> Iterator[Batch]:
        return self._wishes.samples.batches([1], "calibration") if self._wishes.samples else iter(())

    def _counted_samples(self) -> int:
        samples, labels = self._wishes.samples, self._wishes.labels
        sizes = [len(batch.numbers) for batch in samples.batches([1])] if samples else []
        if labels is not None and len(labels) != sum(sizes):
            raise InputError(f"There are {counted(labels, 'label')} for {sum(sizes):,} samples.")
        return len(sizes)
