"""`graphkiln build`."""

import time
from pathlib import Path
from typing import Annotated

import typer

import graphkiln
from graphkiln.cli.options import (
    AsJson,
    CalibrationPath,
    Force,
    MaxError,
    Model,
    Options,
    Resize,
    SamplesPath,
    Scaling,
    takes_model_options,
)
from graphkiln.cli.outputs import check_destination, print_signature


@takes_model_options
def build(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="ENGINE", help="The file to write.")],
    options: Options,
    samples: SamplesPath = None,
    scaling: Scaling = None,
    resize: Resize = "stretch",
    labels: Annotated[Path | None, typer.Option(help="Each sample's class: an .npy, or a number on each line.")] = None,
    calibration: CalibrationPath = None,
    calibrator: Annotated[str | None, typer.Option(help="max, percentile or entropy. By default, the best.")] = None,
    target: Annotated[str | None, typer.Option(help="cpu or cuda: the device to plan for, if not this one.")] = None,
    reference: Annotated[str, typer.Option(help="auto, tensorflow or graph.")] = "auto",
    max_error: MaxError = None,
    min_confident_agreement: Annotated[float, typer.Option(help="On top-1, where the reference is sure.")] = 0.99,
    min_agreement: Annotated[float, typer.Option(help="On top-1 of all samples, and on detections.")] = 0.90,
    max_accuracy_loss: Annotated[float, typer.Option(help="Against --labels.")] = 0.01,
    force: Force = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a fuller report here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Build an engine, verify it, and save it as one file. Exits with 1 if the model or the engine is wrong."""
    from rich.filesize import decimal

    sources = [path for path in (model, samples, labels, calibration) if path]
    check_destination(output, *sources)
    if report:
        check_destination(report, *sources)
        if report.resolve() == output.resolve():
            raise graphkiln.InputError(f"The engine and the report cannot both be {output}.")
    started = time.monotonic()
    engine = graphkiln.build(
        model,
        samples=samples,
        scaling=scaling,
        resize=resize,
        labels=labels,
        calibration=calibration,
        calibrator=calibrator,
        target=target,
        reference=reference,
        thresholds=graphkiln.Thresholds(max_error, min_confident_agreement, min_agreement, max_accuracy_loss),
        force=force,
        report=report,
        **options,
    )
    engine.save(output)
    written = f"{output} ({decimal(output.stat().st_size)})"
    if engine.calibration:
        engine.calibration.save(beside := output.with_name(f"{output.name}.calibration.json"))
        written += f" and {beside}"
    assert engine.report is not None
    if as_json:
        print(engine.report.to_json())
        return
    print_signature(engine.inputs, engine.outputs)
    print(engine.report)
    print(
        f"Built {written} for {target or engine.device} in {engine.precision}, in {time.monotonic() - started:.1f} s."
    )
