"""`graphkiln export`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

import graphkiln
from graphkiln.cli.options import Model, Options, Resize, SamplesPath, Scaling, takes_model_options
from graphkiln.cli.outputs import check_destination, printable


@takes_model_options
def export(
    model: Model,
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="onnx, tensorrt, triton or savedmodel.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The file or folder to write.")],
    options: Options,
    samples: SamplesPath = None,
    scaling: Scaling = None,
    resize: Resize = "stretch",
    calibration: Annotated[Path | None, typer.Option(help="An earlier build's calibration file, or engine.")] = None,
    target: Annotated[str | None, typer.Option(help="cpu or cuda: where an ONNX file will run.")] = None,
    largest_part: Annotated[bool, typer.Option("--largest-part", help="Leave out the host ops.")] = False,
    compute_capability: Annotated[str | None, typer.Option(help="The card to build a plan for, as in 7.5.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Write nothing, and verify the plan at OUT.")] = False,
    max_error: Annotated[float | None, typer.Option(help="Numeric error. By default, the precision's own.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Go on past a finding or a failed verification.")] = False,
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
    for role, specs in (("Input", result.signature.inputs), ("Output", result.signature.outputs)):
        for name, spec in specs.items():
            print(printable(f"{role:11}{name}: {spec}"))
    print(result.report or "The engine was saved without being verified.")
    print(*map(printable, result.notes), sep="\n")
    if not verify:
        print(f"Wrote {output}.")
        if result.is_plan and not result.is_verified:
            print(f"To verify it, run this on its card:\n  graphkiln {shlex.join(sys.argv[1:])} --verify")
