"""The whole pipeline with `verify` watching: check a model, and build a verified engine from it."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from graphkiln.engine import file
from graphkiln.engine.engine import Engine
from graphkiln.engine.pipeline import ModelOptions, Opened, open_model
from graphkiln.engine.recipe import Recipe
from graphkiln.errors import InputError
from graphkiln.formats.locate import model_files
from graphkiln.ir.lineage import name_tensors
from graphkiln.ir.replay import copied
from graphkiln.precision import Calibration, Scheme
from graphkiln.precision.stated import stated_ranges
from graphkiln.rewrite import simplify
from graphkiln.runtime.backend import preparing
from graphkiln.runtime.devices import open_accelerator
from graphkiln.samples import Samples
from graphkiln.samples.labels import read_labels
from graphkiln.samples.sources import Given, open_samples
from graphkiln.verify import Diagnosis, Report, Thresholds
from graphkiln.verify.build import Build
from graphkiln.verify.check import diagnose
from graphkiln.verify.choice import Choice
from graphkiln.verify.norms import Norms
from graphkiln.verify.reference import Reference, tensor_name
from graphkiln.verify.subject import Subject
from graphkiln.verify.wishes import Wishes
from graphkiln.writing import replacing

PathLike = str | os.PathLike[str]


def check(
    path: PathLike,
    *,
    samples: Given | None = None,
    scaling: str | None = None,
    resize: str = "stretch",
    device: str = "auto",
    **options: Unpack[ModelOptions],
) -> Diagnosis:
    """Find out whether a model is healthy, on `samples` or else on probes. It runs in FP32 on the CPU, or as built."""
    opened = open_model(path, **options)
    subject = Subject(opened.recipe.model, opened.recipe.ranges)
    return diagnose(subject, Norms(opened.graph, subject), _samples(samples, subject, scaling, resize))


def build(
    path: PathLike,
    *,
    samples: Given | None = None,
    scaling: str | None = None,
    resize: str = "stretch",
    labels: PathLike | Iterable[int] | None = None,
    calibration: PathLike | Calibration | None = None,
    calibrator: str | None = None,
    target: str | None = None,
    reference: str = "auto",
    thresholds: Thresholds = Thresholds(),  # noqa: B008
    force: bool = False,
    report: PathLike | None = None,
    device: str = "auto",
    **options: Unpack[ModelOptions],
) -> Engine:
    """As `load`, but check the model, choose and calibrate a precision, compile, and verify. `save` keeps the result.

    Raises `VerificationError` for an unhealthy model or a wrong engine, unless `force` is set. `engine.report` says
    what was found, and `report` names an HTML file for more. docs/diagnosis.md and docs/precision.md have the rest.
    """
    opened = open_model(path, **options)
    recipe, precision = opened.recipe, options.get("precision", "auto")
    if not opened.source and (calibration or calibrator or target):
        raise InputError(f"{opened.path} is a built engine, whose plan is already chosen. Build from its model.")
    lowered = replace(recipe.model, graph=copied(recipe.model.graph))
    subject = Subject(lowered, recipe.ranges)
    wishes = Wishes(
        precision if opened.source else "fp32",
        on_gpu=open_accelerator(device, precision) is not None,
        target=target,
        samples=_samples(samples, subject, scaling, resize),
        labels=None if labels is None else read_labels(labels),
        calibration=_calibration(calibration),
        calibrator=calibrator,
        reference=reference,
        thresholds=thresholds,
        force=force,
    )
    if opened.source:
        simplify(recipe.model.graph)
    ends = opened.graph.inputs
    for graph in (lowered.graph, recipe.model.graph):
        name_tensors(graph, [tensor_name(ends[key].ref) if ends else key for key in subject.specs])

    def make(scheme: Scheme) -> Engine:
        made = replace(recipe, model=choice.applied(scheme), precision=scheme.precision) if opened.source else recipe
        return Engine(made, device)

    with closing(Reference(subject) if opened.source else Reference(subject, "its own graph on the CPU")) as judge:
        choice = Choice(recipe.model, judge, wishes, stated_ranges(opened.graph), _digest(opened, options))
        if opened.source:
            judge.use_tensorflow(opened.source, opened.graph, options.get("signature"), reference)
        with preparing():  # the kernels that are judged must be those that will serve
            done = Build(judge, Norms(opened.graph, subject), choice, wishes, make)
    found = replace(done.report, source_bytes=sum(each.stat().st_size for each in model_files(opened.path)))
    found = _after(recipe, found)
    if report is not None:
        page = done.page(found)
        with replacing(Path(report)) as stream:
            stream.write(page.encode(errors="backslashreplace"))
    done.engine.record(found, done.calibration or recipe.calibration)
    return done.engine


def _samples(given: Given | None, subject: Subject, scaling: str | None, resize: str) -> Samples | None:
    if given is None or not subject.specs:
        return None
    samples = open_samples(given, subject.model, subject.ranges, scaling=scaling, resize=resize)
    if (first := next((call for call in samples.calls() if any(each.size for each in call.values())), None)) is None:
        raise InputError(f"There are no samples in {samples.name}.")
    samples.in_rows = subject.has_rows(first)
    return samples


def _calibration(given: PathLike | Calibration | None) -> Calibration | None:
    """An engine holds the one that it was built with."""
    if given is None or isinstance(given, Calibration):
        return given
    if not file.is_engine(Path(given)):
        return Calibration.read(Path(given))
    if (found := file.read(Path(given)).calibration) is None:
        raise InputError(f"The engine {given} is not in 8 bits, so it holds no calibration.")
    return found


def _digest(opened: Opened, options: ModelOptions) -> str:
    """Of the contents of the model's files, whatever their names, and of which weights were taken."""
    digests = [b"moving averages"] * options.get("moving_averages", False)
    for path in model_files(opened.path):
        with path.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _after(recipe: Recipe, found: Report) -> Report:
    """An engine that is built again, as for more shapes, keeps the record of how it compared with its model."""
    if (earlier := recipe.report) is None:
        return found
    failures = [each for each in found.measures if not each.passed]
    note = f"Built again for {found.device}, and compared with {found.reference} on {found.verified_on}."
    return replace(
        earlier,
        precision=found.precision,
        device=found.device,
        measures=earlier.measures + failures,
        findings=earlier.findings or found.findings,
        forced=earlier.forced or found.forced,
        engine_ms=None,
        notes=[*earlier.notes, note],
    )
