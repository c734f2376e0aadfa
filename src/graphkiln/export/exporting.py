"""From a model to an export: build a verified engine, take what the format can hold, write it and verify that."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx_ir import DataType

from graphkiln.engine import Engine, Thresholds, build, file, load
from graphkiln.engine.pipeline import ModelOptions, listed
from graphkiln.engine.recipe import Recipe
from graphkiln.errors import InputError, UnsupportedError, install_command, listing
from graphkiln.export import as_onnx, as_savedmodel, as_tensorrt, as_triton, portion
from graphkiln.export.destination import check_destination, staged
from graphkiln.export.proof import Proof
from graphkiln.formats.locate import locate
from graphkiln.formats.source import read_source
from graphkiln.ir import Model
from graphkiln.ops import fallback
from graphkiln.runtime.devices import TENSORRT
from graphkiln.runtime.tensorrt import library
from graphkiln.samples import Batch, open_samples
from graphkiln.samples.probes import USUAL_SPANS
from graphkiln.samples.sources import MOST_ITEMS
from graphkiln.samples.stream import Spool
from graphkiln.signature import Signature
from graphkiln.tfgraph import extract
from graphkiln.verify import Report
from graphkiln.verify.subject import Subject, answered
from graphkiln.verify.trials import batch_sizes, probed_batches

FORMATS = ("onnx", "tensorrt", "triton", "savedmodel")

_IN_FLOAT32 = ("auto", "fp32", "tf32")


@dataclass(frozen=True)
class Exported:
    signature: Signature
    report: Report | None
    """How the engine behind the export compared with the model."""
    notes: list[str]
    """How the export compared with that engine, and what its user should know."""
    is_plan: bool
    is_verified: bool
    """Whether it gave the engine's answers in the runtime that it is for."""


def export(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: str,
    *,
    largest_part: bool = False,
    compute_capability: str | None = None,
    verify_only: bool = False,
    **options: Any,
) -> Exported:
    """`options` are those of `graphkiln.build`. docs/exports.md describes the formats and the other keywords."""
    path, output = locate(Path(path)), Path(output)
    is_plan = format == "tensorrt" or (format == "triton" and options.get("device") == TENSORRT)
    _check_request(path, format, options, is_plan=is_plan, largest_part=largest_part)
    if (compute_capability or verify_only) and not is_plan:
        raise InputError("--compute-capability and --verify are for TensorRT plans.")
    if is_plan:
        library.capability_named(compute_capability)
    if not verify_only:
        check_destination(output, path, is_folder=format in ("triton", "savedmodel"))
    samples = options.get("samples")
    if isinstance(samples, Iterable) and not isinstance(samples, str | Mapping | np.ndarray):
        options["samples"] = Spool(itertools.islice(samples, MOST_ITEMS))  # they are read twice

    engine = _engine(path, options, is_plan=is_plan)
    model, batches, notes = engine.model, _batches(engine, options), list[str]()
    if format != "savedmodel":
        model, batches, notes = _portable(model, batches, largest_part)
    precision = "tf32" if is_plan and options.get("precision") == "tf32" else engine.precision
    thresholds, force = options.get("thresholds", Thresholds()), options.get("force", False)
    proof = Proof(model, batches, precision, thresholds, on_probes=samples is None, force=force)
    name = "model.plan" if is_plan else "model.onnx"
    if verify_only:
        notes += as_tensorrt.verify(proof, output / "1" / name if format == "triton" else output)
        return Exported(model.signature, engine.report, notes, is_plan, proof.has_passed)

    ranges = as_tensorrt.profile_for(proof, engine.ranges) if is_plan else engine.ranges
    with staged(output) as place:
        if format == "triton":
            apart = Engine(Recipe(model, precision, engine.source_kind), "cpu").runs_rows_apart
            config, about = as_triton.config_for(model.signature, ranges, is_plan=is_plan, rows_stay_apart=apart)
            (place / "1").mkdir(parents=True)
            (place / "config.pbtxt").write_text(config, "utf-8")
            place, notes = place / "1" / name, notes + about
        if format == "savedmodel":
            notes += _write_saved_model(proof, place, path, options)
        elif is_plan:
            notes += as_tensorrt.write(proof, place, ranges, compute_capability)
        else:
            notes += as_onnx.write(proof, place, for_gpu=options.get("target") == "cuda" or _is_for_gpu(model))
    return Exported(model.signature, engine.report, notes, is_plan, proof.has_passed)


def _check_request(path: Path, format: str, options: Mapping[str, Any], *, is_plan: bool, largest_part: bool) -> None:
    if format not in FORMATS:
        raise InputError(f"Unknown format {format!r}. Choose from {listing(FORMATS)}.")
    if is_plan and options.get("target") == "cpu":
        raise InputError("A TensorRT plan cannot have the target 'cpu'.")
    if format != "savedmodel":
        return
    if file.is_engine(path):
        raise InputError(f"{path} is a built engine, which holds no TensorFlow graph. Export from its model.")
    if largest_part or options.get("target") or options.get("precision", "auto") not in _IN_FLOAT32:
        raise InputError("A SavedModel holds the whole graph in its own types: it has no precision, target or part.")
    if not fallback.is_installed():
        raise UnsupportedError(f"A SavedModel is verified in TensorFlow. Add it with: {install_command('tensorflow')}")


def _engine(path: Path, options: Mapping[str, Any], *, is_plan: bool) -> Engine:
    """Built on the CPU, since no kernel of ours goes into an export."""
    if file.is_engine(path):
        if given := [name for name in ("calibration", "calibrator", "target") if options.get(name)]:
            raise InputError(f"{path} is a built engine, so its {given[0]} is already chosen.")
        return load(
            path, device="cpu", **{key: options[key] for key in ModelOptions.__optional_keys__ & options.keys()}
        )
    precision, target = options.get("precision", "auto"), options.get("target")
    if is_plan or (not target and precision not in _IN_FLOAT32):
        target = "cuda"
    if not target and precision == "auto":  # what is fastest depends on where it will run
        precision = "fp32"
    return build(path, **{**options, "device": "cpu", "precision": precision, "target": target})


def _is_for_gpu(model: Model) -> bool:
    narrow = (DataType.FLOAT16, DataType.BFLOAT16, DataType.FLOAT8E4M3FN)
    results = ((node.op_type, value.dtype) for node in model.graph.all_nodes() for value in node.outputs)
    return any(dtype in narrow or (op, dtype) == ("QuantizeLinear", DataType.INT8) for op, dtype in results)


def _batches(engine: Engine, options: Mapping[str, Any]) -> Iterator[Batch]:
    subject = Subject(engine.model, engine.ranges, engine.executor)
    if (given := options.get("samples")) is None:
        return probed_batches(subject, USUAL_SPANS[:2])
    scaling, resize = options.get("scaling"), options.get("resize", "stretch")
    samples = open_samples(given, engine.model, engine.ranges, scaling=scaling, resize=resize)
    samples.in_rows = subject.has_rows(next(samples.calls()))
    return samples.batches(batch_sizes(subject))


def _portable(model: Model, batches: Iterator[Batch], may_cut: bool) -> tuple[Model, Iterator[Batch], list[str]]:
    """What ONNX can hold of the model, the inputs that reach it, and notes."""
    model, notes = portion.without_checks(model)
    if work := portion.host_work(model):
        part = portion.largest_part(model)
        if not may_cut:
            raise UnsupportedError(
                f"ONNX and TensorRT have no ops for this model's {work}. The largest part without them {part}. "
                "Export that with --largest-part, or make your own cut with --inputs and --outputs."
            )
        batches = _at_cut(Subject(model, {}), part, batches)
        model, notes = part.model, [*notes, f"Left out {work}. The part that is left {part}."]
    model, renamed = portion.with_distinct_names(model)
    return model, batches, notes + renamed


def _at_cut(whole: Subject, part: portion.Part, batches: Iterator[Batch]) -> Iterator[Batch]:
    tap = whole.tap(part.sources)
    for batch in batches:
        for _, tensors in answered(tap, [batch.inputs]):
            yield replace(batch, inputs=dict(zip(part.model.signature.inputs, tensors.values(), strict=True)))


def _write_saved_model(proof: Proof, folder: Path, path: Path, options: Mapping[str, Any]) -> list[str]:
    source = read_source(path, listed(options.get("tags")))
    graph = extract(
        source,
        inputs=listed(options.get("inputs")),
        outputs=listed(options.get("outputs")),
        signature=options.get("signature"),
        moving_averages=options.get("moving_averages", False),
    )
    return as_savedmodel.write(proof, folder, source, graph)
