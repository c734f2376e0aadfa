"""Is the model itself healthy?"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from graphkiln.errors import counted
from graphkiln.ir import Model
from graphkiln.runtime.executor import Executor
from graphkiln.samples import Arrays, Samples
from graphkiln.samples.probes import USUAL_SPANS
from graphkiln.samples.stream import with_rows
from graphkiln.signature import ShapeRange
from graphkiln.verify import progress
from graphkiln.verify.answers import probed_findings, sampled_findings
from graphkiln.verify.findings import Diagnosis, Finding
from graphkiln.verify.norms import Norms
from graphkiln.verify.ranges import saturation_on_samples, statistics_on_probes, statistics_on_samples
from graphkiln.verify.subject import Subject, answered
from graphkiln.verify.training import dropout_findings, row_findings

_MOST_SAMPLES = 16


class Runnable(Protocol):
    """An engine, as far as this stage needs to know."""

    @property
    def model(self) -> Model: ...
    @property
    def ranges(self) -> Mapping[str, ShapeRange]: ...
    @property
    def runs_rows_apart(self) -> bool: ...
    @property
    def executor(self) -> Executor: ...
    @property
    def device(self) -> str: ...
    @property
    def precision(self) -> str: ...
    def prepare(self) -> None: ...


def screen(engine: Runnable) -> list[Finding]:
    """A quick check of an engine, for a server to make before it says that a model is ready:

        for finding in screen(engine):
            if finding.certain:
                raise ModelError(f"The model is broken: {finding}")
            log.warning("%s", finding)

    A healthy model costs about three calls with a batch of one, and a few with a batch of two unless its rows are
    proved to stay apart. It needs no source files. It leaves a model's state as it was.
    """
    subject = Subject(engine.model, engine.ranges, engine.executor)
    findings = probed_findings(subject) + dropout_findings(subject, next(subject.probes(USUAL_SPANS[1:]), None))
    return findings if engine.runs_rows_apart else findings + _row_mixing(subject, subject.probes(USUAL_SPANS[:1] * 3))


def diagnose(subject: Subject, norms: Norms, samples: Samples | None) -> Diagnosis:
    """`subject` is the model as it was lowered, before batch norms are folded away."""
    if samples:
        calls = _distinct(batch.inputs for batch in itertools.islice(samples.batches([1]), 8 * _MOST_SAMPLES))
        answers = list(map(subject.run, progress.shown(calls, "Checking the model", len(calls))))
        findings = norms.findings(calls) or statistics_on_samples(subject, norms, calls)
        shown = probed_findings(subject) if len(calls) < _MOST_SAMPLES else []
        findings += shown or saturation_on_samples(subject, calls, answers) or sampled_findings(subject, calls, answers)
        basis = f"{counted(calls, 'sample')} from {samples.name}"
    else:
        calls = [call for call, _ in answered(subject.run, subject.probes(USUAL_SPANS[:1] * 3))]
        findings = norms.findings(calls) or statistics_on_probes(subject, norms)
        findings += probed_findings(subject)
        why_not = f"its graph alone, and not on probes, since {subject.why_no_probes}. Give --samples"
        basis = why_not if subject.probe_shapes is None else "probes"
    findings += dropout_findings(subject, next(iter(calls), None))
    if all(each.kind != "training-batch-norm" for each in findings):
        findings += _row_mixing(subject, calls)
    causes = {each.kind: each for each in reversed(findings)}
    return Diagnosis(basis, [each for each in findings if causes[each.kind] is each])


def _distinct(calls: Iterable[Arrays]) -> list[Arrays]:
    found: list[Arrays] = []
    for call in calls:
        if not any(all(np.array_equal(call[name], other[name]) for name in call) for other in found):
            found.append(call)
        if len(found) == _MOST_SAMPLES:
            break
    return found


def _row_mixing(subject: Subject, calls: Iterable[Arrays]) -> list[Finding]:
    calls = list(calls)
    calls = [call for call in calls if all(call[name].shape == calls[0][name].shape for name in call)]
    if len(calls) < 2:
        return []
    first, other = calls[:2]
    if subject.has_rows(first):
        first, other = (with_rows(subject.specs, call, [0, 0]) for call in (first, other))
    batched: Sequence[str] = [name for name, array in first.items() if array.ndim and len(array) > 1]
    if len({len(first[name]) for name in batched}) != 1 or not _may_be_batch(subject, first, batched):
        return []
    second = first | {name: np.concatenate([first[name][:1], other[name][1:]]) for name in batched}
    return row_findings(subject, first, second)


def _may_be_batch(subject: Subject, call: Arrays, names: Sequence[str]) -> bool:
    """A first dimension that is fixed may as well be a vector's length, or a picture's height."""
    if all((subject.specs[name].shape or (None,))[0] is None for name in names):
        return all(len(call[name]) == 2 and call[name].ndim > 1 for name in names)
    return all(call[name].ndim == 4 for name in names)
