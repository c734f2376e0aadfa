"""What a model is, and where each part of it runs."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphkiln.engine import file
from graphkiln.engine.engine import Engine
from graphkiln.engine.pipeline import load
from graphkiln.errors import AmbiguityError, UnsupportedError
from graphkiln.formats.locate import locate, model_files
from graphkiln.formats.slices import SliceTables
from graphkiln.formats.source import Source, read_source
from graphkiln.ir.values import origin
from graphkiln.runtime.placement import CPU, PYTHON, TOO_LIGHT
from graphkiln.runtime.plan import Plan, Segment
from graphkiln.signature import Shape, TensorSpec, type_name
from graphkiln.tfgraph import endpoints


@dataclass(frozen=True)
class Tensor:
    type: str | None
    shape: Shape | None


@dataclass(frozen=True)
class Tensors:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass(frozen=True)
class Reason:
    why: str
    nodes: list[str]
    """By TensorFlow's names."""


@dataclass(frozen=True)
class Step:
    """One segment of the plan."""

    where: str
    ops: dict[str, int]
    reasons: list[Reason]
    """For each of its nodes that is not on the accelerator."""
    bodies: dict[str, list["Step"]]
    """The plans within a branch or loop that Python steps through."""


@dataclass
class Report:
    path: str
    form: str
    description: str
    size: int
    """Of all its files, in bytes."""
    tensorflow_version: str | None = None
    graph_version: int | None = None
    tag_sets: list[list[str]] = field(default_factory=list)
    signatures: dict[str, Tensors] = field(default_factory=dict)
    obstacles: list[str] = field(default_factory=list)
    """Why it cannot be converted. What follows is filled in only if there are none."""
    device: str | None = None
    precision: str | None = None
    why_no_gpu: str = ""
    engine: Tensors | None = None
    changes: list[str] = field(default_factory=list)
    segments: list[Step] = field(default_factory=list)


def inspect(path: Path, **options: Any) -> Report:
    """`options` are those of `load`. A sound model that cannot be converted still gets a report."""
    path = locate(path)
    report = Report(str(path), "engine", "graphkiln engine", sum(each.stat().st_size for each in model_files(path)))
    if file.is_engine(path):
        _add_engine(report, load(path, **options), options)
        return report
    source = read_source(path, options.get("tags"))
    _add_source(report, source)
    try:
        _add_engine(report, load(source.path, **options), options)
    except (AmbiguityError, UnsupportedError) as error:
        heading, *items = str(error).splitlines()
        report.obstacles = [item.strip() for item in items] or [heading]
    return report


def _add_source(report: Report, source: Source) -> None:
    meta_graph = source.meta_graph
    report.form, report.description = source.kind, _description(source)
    # A Keras file's graph is written by the TensorFlow that is installed, which says nothing of the file.
    if source.kind != "keras":
        report.tensorflow_version = meta_graph.meta_info_def.tensorflow_version or None
        report.graph_version = meta_graph.graph_def.versions.producer or None
    report.tag_sets = [list(tags) for tags in source.tag_sets]
    for name in endpoints.signature_names(meta_graph):
        sides = (meta_graph.signature_def[name].inputs, meta_graph.signature_def[name].outputs)
        specs = ({key: end.spec for key, end in endpoints.described(side).items()} for side in sides)
        report.signatures[name] = Tensors(*map(_tensors, specs))


def _description(source: Source) -> str:
    if source.kind == "checkpoint":
        return f"{'V1' if isinstance(source.variables, SliceTables) else 'V2'} checkpoint"
    if source.kind == "saved_model" and source.path.with_name("tfhub_module.pb").is_file():
        return "TensorFlow 1 Hub module"
    return {"graphdef": "GraphDef", "keras": "Keras model", "saved_model": "SavedModel"}[source.kind]


def _add_engine(report: Report, engine: Engine, options: Mapping[str, Any]) -> None:
    report.device, report.precision, report.changes = engine.device, engine.precision, list(engine.changes)
    report.engine = Tensors(_tensors(engine.inputs), _tensors(engine.outputs))
    if options.get("device") == "cpu":
        report.why_no_gpu = "the device 'cpu' was chosen; leave out --device to use a GPU"
    elif not engine.accelerator:
        report.why_no_gpu = "no NVIDIA GPU can be used here; --device cuda says what is missing"
    report.segments = _steps(engine.executor.plan, report.why_no_gpu)


def _steps(plan: Plan, otherwise: str) -> list[Step]:
    return [_step(plan, segment, otherwise) for segment in plan.segments]


def _step(plan: Plan, segment: Segment, otherwise: str) -> Step:
    reasons: dict[str, dict[str, None]] = defaultdict(dict)
    nodes = [node for node in segment.nodes if node.op_type != "Identity"]  # which only ends a graph
    for node in nodes:
        if segment.where in (CPU, PYTHON):
            # A light node may be worked out again beside its reader, away from the place that it was given.
            why = plan.placements[node].why or otherwise or TOO_LIGHT.why
            reasons[why][origin(node)] = None
    return Step(
        segment.where,
        dict(Counter(node.op_type for node in nodes).most_common()),
        [Reason(why, list(names)) for why, names in reasons.items()],
        {name: _steps(body, otherwise) for name, body in segment.bodies.items()},
    )


def _tensors(specs: Mapping[str, TensorSpec | None]) -> dict[str, Tensor]:
    unstated = Tensor(None, None)
    return {name: Tensor(type_name(spec.dtype), spec.shape) if spec else unstated for name, spec in specs.items()}
