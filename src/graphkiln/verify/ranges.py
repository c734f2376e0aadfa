"""Whether the inputs have the range that the network was trained on, and its statistics fit what it computes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from graphkiln.ir.lineage import source_of, upstream
from graphkiln.ir.values import made_by
from graphkiln.samples import Arrays
from graphkiln.samples.probes import USUAL_SPANS, Span
from graphkiln.verify.answers import saturated
from graphkiln.verify.findings import Finding
from graphkiln.verify.norms import MISFIT, RESTORE_STATISTICS, Norm, Norms
from graphkiln.verify.subject import Subject

_RESCALINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "x / 255": lambda x: x / 255,
    "x / 127.5 - 1": lambda x: x / 127.5 - 1,
    "x * 255": lambda x: x * 255,
    "(x + 1) * 127.5": lambda x: (x + 1) * 127.5,
}
_FITS = 5
_NO_DOUBT = 1e-20  # a runner-up's probability; trained classifiers are seldom so sure, and never always
_MOST_CALLS = 4


def statistics_on_samples(subject: Subject, norms: Norms, calls: Sequence[Arrays]) -> list[Finding]:
    if not norms.all:
        return []
    calls, measure = calls[:_MOST_CALLS], norms.measure(norms.all)
    ratios = measure(calls)
    if (name := _scalable(subject)) and _misfit(ratios[0]) > MISFIT:
        at_first = norms.measure(norms.all[:1])
        misfits = {how: _misfit(at_first(_rescaled(calls, name, how))[0]) for how in _RESCALINGS}
        if misfits[best := min(misfits, key=misfits.__getitem__)] < _FITS:
            size = "larger" if ratios[0, 0] > MISFIT else "smaller"
            shown = f"This batch norm gets values {_misfit(ratios[0]):,.0f} times {size} than it did in training."
            return [_wrong_range(norms.all[0].name, name, calls, shown, best)]
    return _first_misfit(norms.all, ratios, "the samples")


def statistics_on_probes(subject: Subject, norms: Norms) -> list[Finding]:
    """Only for pictures, in whichever usual range suits the first norm: other data may be in any units."""
    if not norms.all or [len(spec.shape or ()) for spec in subject.specs.values()] != [4]:
        return []
    measure = norms.measure(norms.all)
    trials = [measure([call]) for call in subject.probes(USUAL_SPANS[:3])]
    if not trials or any(ratios[:, 0].max() <= MISFIT for ratios in trials):
        return []
    return _first_misfit(norms.all, min(trials, key=lambda ratios: _misfit(ratios[0])), "pictures in any usual range")


def likely_spans(subject: Subject, norms: Norms) -> list[Span]:
    """For probes that a build is verified on: the usual ranges, bar those that the first batch norm rules out."""
    if all(len(spec.shape or ()) != 4 for spec in subject.specs.values()):
        return list(USUAL_SPANS[:2])
    spans = [replace(span, ids=2) for span in USUAL_SPANS[:3]]
    if not norms.all:
        return spans
    measure = norms.measure(norms.all[:1])
    misfits = [_misfit(measure([call])[0]) for call in subject.probes(spans)]
    return [span for span, misfit in zip(spans, misfits, strict=False) if misfit <= _FITS * min(misfits)] or spans


def saturation_on_samples(subject: Subject, calls: Sequence[Arrays], answers: Sequence[Arrays]) -> list[Finding]:
    for output, value in subject.outputs.items():
        softmax = made_by(source_of(value, ("Identity", "Reshape", "Squeeze")), "Softmax")
        if not softmax or not all(_is_saturated(given[output]) for given in answers):
            continue
        shown = f"Output {output!r} gives one class a probability of 1 for every sample."
        if name := _scalable(subject):
            for how in list(_RESCALINGS)[:2] if max(call[name].max() for call in calls) > MISFIT else ():
                if not any(_is_saturated(subject.run(call)[output]) for call in _rescaled(calls[:2], name, how)):
                    return [_wrong_range(name, name, calls, shown, how)]
        if len(calls) >= _MOST_CALLS:
            tensors = subject.tap([*subject.graph.inputs, *subject.numbers_behind([value])])(calls[0])
            return [saturated(upstream(subject.graph, [value]), tensors, softmax, shown, certain=False)]
    return []


def _is_saturated(probabilities: np.ndarray) -> bool:
    if not probabilities.size or probabilities.shape[-1:] <= (1,):
        return False
    return bool((np.sort(probabilities.astype(np.float64))[..., -2] < _NO_DOUBT).all())


def _misfit(ratios: np.ndarray) -> float:
    return max(ratios[0], 1 / ratios[1])


def _first_misfit(norms: Sequence[Norm], ratios: np.ndarray, where: str) -> list[Finding]:
    for norm, (distance, _) in zip(norms, ratios, strict=True):
        if distance > MISFIT:
            evidence = f"On {where}, this batch norm gets values {distance:,.0f} deviations from its moving mean."
            mend = f"If the inputs are scaled as in training, the statistics are stale. {RESTORE_STATISTICS}"
            return [Finding("moving-statistics", norm.name, evidence, mend)]
    return []


def _scalable(subject: Subject) -> str | None:
    """The float input of the highest rank."""
    floats = {
        name: 4 if spec.shape is None else len(spec.shape)
        for name, spec in subject.specs.items()
        if spec.dtype.kind == "f"
    }
    return max(floats, key=floats.__getitem__, default=None)


def _rescaled(calls: Sequence[Arrays], name: str, how: str) -> list[Arrays]:
    return [call | {name: np.asarray(_RESCALINGS[how](call[name]))} for call in calls]


def _wrong_range(node: str, name: str, calls: Sequence[Arrays], shown: str, how: str) -> Finding:
    low, high = min(call[name].min() for call in calls), max(call[name].max() for call in calls)
    evidence = f"The samples of {name!r} span {low:.3g}..{high:.3g}. {shown}"
    return Finding("input-range", node, evidence, f"Scale them as in training: they fit after {how}, for one.")
