"""`graphkiln run`."""

from pathlib import Path
from typing import Annotated

import typer

import graphkiln
from graphkiln.cli.options import Model, Options, takes_model_options
from graphkiln.cli.outputs import check_destination


@takes_model_options
def run(
    model: Model,
    samples: Annotated[Path, typer.Option(help="An .npz keyed by input name, or an .npy for a single input.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.npz", help="The file to write.")],
    options: Options,
) -> None:
    """Run a model on samples, and save its answers."""
    from graphkiln.engine.samples import read_samples, write_arrays
    from graphkiln.signature import TensorSpec

    check_destination(output, model, samples)
    engine = graphkiln.load(model, **options)
    answers = engine.run(read_samples(samples, engine.inputs))
    write_arrays(output, answers)
    for name, array in answers.items():
        print(f"{name}: {TensorSpec(array.dtype, array.shape)}")
    print(f"Wrote {output}, from {engine.device} in {engine.precision}.")
