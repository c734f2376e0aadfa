"""`graphkiln build`."""

import time
from pathlib import Path
from typing import Annotated

import typer

import graphkiln
from graphkiln.cli.options import Model, Options, takes_model_options
from graphkiln.cli.outputs import check_destination


@takes_model_options
def build(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="ENGINE", help="The file to write.")],
    options: Options,
) -> None:
    """Build an engine, and save it as one file."""
    check_destination(output, model)
    started = time.monotonic()
    engine = graphkiln.build(model, **options)
    engine.save(output)
    for role, specs in (("input", engine.inputs), ("output", engine.outputs)):
        for name, spec in specs.items():
            print(f"{role:7}{name}: {spec}")
    size, seconds = output.stat().st_size / 1e6, time.monotonic() - started
    print(f"Built {output} ({size:.1f} MB) for {engine.device} in {engine.precision}, in {seconds:.1f} s.")
