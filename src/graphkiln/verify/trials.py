"""The inputs that a build is verified on, with the reference's answers."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from graphkiln.errors import InputError, listing
from graphkiln.samples import Arrays, Batch
from graphkiln.samples.probes import Span, probe
from graphkiln.samples.stream import Spool, row_inputs, with_rows
from graphkiln.verify.comparison import Comparison, output_kinds
from graphkiln.verify.measures import Measure, Thresholds
from graphkiln.verify.progress import shown
from graphkiln.verify.reference import Reference
from graphkiln.verify.subject import Subject, are_alike

FEWEST_TO_AGREE = 32

_USUAL_BATCH = 8


@dataclass(frozen=True)
class Verdict:
    measures: list[Measure]
    failing: Arrays | None = None
    """The first inputs on which it did not pass."""

    @property
    def failures(self) -> list[Measure]:
        return [measure for measure in self.measures if not measure.passed]


class Trials:
    def __init__(
        self,
        reference: Reference,
        batches: Iterable[Batch],
        thresholds: Thresholds,
        *,
        on_probes: bool,
        labels: np.ndarray | None = None,
    ) -> None:
        self._subject, self._thresholds, self._labels, self.on_probes = reference.subject, thresholds, labels, on_probes
        self.kinds = output_kinds(reference.subject.model)
        self.random: list[str] = []
        """The outputs that the reference itself does not repeat."""
        self._answered = Spool(self._ask(reference, Spool(batches)))
        self.count = sum(len(batch.numbers) for batch, _ in self._answered)
        self.are_few = on_probes or self.count < FEWEST_TO_AGREE
        self.kinds = {name: kind for name, kind in self.kinds.items() if name not in self.random}

    def _ask(self, reference: Reference, batches: Spool[Batch]) -> Iterator[tuple[Batch, Arrays]]:
        for number, batch in enumerate(shown(batches, f"Running {reference.name}", len(batches))):
            try:
                answers = reference.run(batch.inputs)
            except InputError:
                if self.on_probes:
                    continue
                raise
            if number < 3 and reference.subject.random:
                again = reference.run(batch.inputs)
                moved = (name for name in answers if not are_alike(again[name], answers[name], 1e-3))
                self.random += [name for name in moved if name not in self.random]
            yield batch, answers

    def batches(self) -> Iterator[Batch]:
        return (batch for batch, _ in self._answered)

    @property
    def first(self) -> Arrays | None:
        return next((batch.inputs for batch in self.batches()), None)

    @property
    def notes(self) -> list[str]:
        return [f"Output {listing(self.random)} is random, and was not compared."] if self.random else []

    def judge(self, engine: Subject, precision: str, label: str) -> Verdict:
        whole, failing = Comparison(self._subject.model, self.kinds), None
        for batch, want in shown(self._answered, f"Verifying {label}", len(self._answered)):
            try:
                got = engine.run(batch.inputs)
            except InputError as error:
                return Verdict([Measure("", f"the engine fails where the reference does not. {error}", None, 0)])
            labels = None if self._labels is None else self._labels[list(batch.numbers)]
            whole.add(got, want, len(batch.numbers), labels)
            if failing is None and self._alone(got, want, len(batch.numbers), precision, self.on_probes).failures:
                failing = batch.inputs
        measures = whole.measures(self._thresholds, precision, on_probes=self.on_probes, are_few=self.are_few)
        return Verdict(measures, failing or self.first)

    def across_batches(self, engine: Subject, precision: str) -> list[Measure]:
        """The engine against itself, at both ends of each range. Only what fails is given."""
        call = next((batch.inputs for batch in self.batches() if len(batch.numbers) > 1), None)
        if call is None or not self._subject.has_rows(call):
            return []
        want, specs = engine.run(call), self._subject.specs
        ranges = (engine.ranges[name] for name in row_inputs(specs, call) if name in engine.ranges)
        for size in sorted({end[0] for each in ranges for end in (each.smallest, each.largest)}):
            expected = {name: array.take(range(size), 0, mode="wrap") for name, array in want.items()}
            with suppress(InputError):  # a range may hold sizes that the model refuses
                verdict = self._alone(engine.run(with_rows(specs, call, range(size))), expected, size, precision, True)
                if verdict.failures:
                    return [replace(each, name=f"at batch {size}, {each.name}") for each in verdict.failures]
        return []

    def _alone(self, got: Arrays, want: Arrays, rows: int, precision: str, on_probes: bool) -> Verdict:
        comparison = Comparison(self._subject.model, self.kinds)
        comparison.add(got, want, rows)
        return Verdict(comparison.measures(self._thresholds, precision, on_probes=on_probes, are_few=False))


def batch_sizes(subject: Subject) -> list[int]:
    """A few, within the ranges that kernels are built for. The last is for the bulk of the samples."""
    ranges = [each for each in subject.ranges.values() if each.smallest[:1] != each.largest[:1]]
    low = max((each.smallest[0] for each in ranges), default=1)
    high = min((each.largest[0] for each in ranges), default=_USUAL_BATCH)
    return [min(max(size, low), high) for size in (1, 2, _USUAL_BATCH)]


def probed_batches(subject: Subject, spans: Sequence[Span]) -> Iterator[Batch]:
    """Of several sizes, and at two shapes where the model takes more than one."""
    seeds = itertools.count()
    for number, shapes in enumerate(itertools.islice(subject.runnable_shapes(), 2)):
        first = probe(subject.model, shapes, spans[0], 0)
        rows = row_inputs(subject.specs, first) if subject.has_rows(first) else []
        sizes = batch_sizes(subject)[: 1 if number else None] if rows else [1] * (1 if number else 3)
        for size, span in zip(sizes, itertools.cycle(spans)):
            calls = [probe(subject.model, shapes, each, next(seeds)) for each in ([span, *spans] * size)[:size]]
            yield Batch(calls[0] | {name: np.concatenate([call[name] for call in calls]) for name in rows}, range(size))
