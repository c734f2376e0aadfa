"""`graphkiln run`."""

from pathlib import Path
from typing import Annotated

import typer

import graphkiln
from graphkiln.cli.options import SAMPLES_HELP, Model, Options, Resize, Scaling, takes_model_options
from graphkiln.cli.outputs import check_destination, printable


@takes_model_options
def run(
    model: Model,
    samples: Annotated[Path, typer.Option(help=SAMPLES_HELP)],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.npz", help="The file to write.")],
    options: Options,
    scaling: Scaling = None,
    resize: Resize = "stretch",
) -> None:
    """Run a model on samples, and save its answers in their order."""
    from graphkiln.engine.batches import answers_for
    from graphkiln.samples import open_samples
    from graphkiln.samples.arrays import write_arrays
    from graphkiln.signature import TensorSpec

    check_destination(output, model, samples)
    engine = graphkiln.load(model, **options)
    answers = answers_for(engine, open_samples(samples, engine.model, engine.ranges, scaling=scaling, resize=resize))
    write_arrays(output, answers)
    for name, array in answers.items():
        print(printable(f"{name}: {TensorSpec(array.dtype, array.shape)}"))
    print(f"Wrote {output}, from {engine.device} in {engine.precision}.")
