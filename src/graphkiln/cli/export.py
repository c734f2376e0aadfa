"""`graphkiln export`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

import graphkiln
from graphkiln.cli.options import (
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
from graphkiln.cli.outputs import check_destination, print_signature, printable


@takes_model_options
def export(
    model: Model,
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="onnx, tensorrt, triton or savedmodel.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The file or folder to write.")],
    options: Options,
    samples: SamplesPath = None,
    scaling: Scaling = None,
    resize: Resize = "stretch",
    calibration: CalibrationPath = None,
    target: Annotated[str | None, typer.Option(help="cpu or cuda: where an ONNX file will run.")] = None,
    largest_part: Annotated[bool, typer.Option("--largest-part", help="Leave out the host ops.")] = False,
    compute_capability: Annotated[str | None, typer.Option(help="The card to build a plan for, as in 7.5.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Write nothing, and verify the plan at OUT.")] = False,
    max_error: MaxError = None,
    force: Force = False,
) -> None:
    """Write the model for another runtime, and verify it there. Exits with 1 if the model or the export is wrong."""
    from graphkiln.export import export as exported

    if output.is_file():
        check_destination(output, *filter(None, (samples, calibration)))
    result = exported(
        model,
        output,
        form,
        largest_part=largest_part,
        compute_capability=compute_capability,
        verify_only=verify,
        samples=samples,
        scaling=scaling,
        resize=resize,
        calibration=calibration,
        target=target,
        thresholds=graphkiln.Thresholds(max_error),
        force=force,
        **options,
    )
    print_signature(result.signature.inputs, result.signature.outputs)
    print(result.report or "The engine was saved without being verified.")
    print(*map(printable, result.notes), sep="\n")
    if not verify:
        print(f"Wrote {output}.")
        if result.is_plan and not result.is_verified:
            print(f"To verify it, run this on its card:\n  graphkiln {shlex.join(sys.argv[1:])} --verify")
