"""`graphkiln check`."""

import json
from dataclasses import asdict

import typer

import graphkiln
from graphkiln.cli.options import AsJson, Model, Options, Resize, SamplesPath, Scaling, takes_model_options

FOUND_WRONG = 1


@takes_model_options
def check(
    model: Model,
    options: Options,
    samples: SamplesPath = None,
    scaling: Scaling = None,
    resize: Resize = "stretch",
    as_json: AsJson = False,
) -> None:
    """Find out whether a model is healthy. Exits with 1 if it is not."""
    diagnosis = graphkiln.check(model, samples=samples, scaling=scaling, resize=resize, **options)
    print(json.dumps(asdict(diagnosis), indent=2) if as_json else diagnosis)
    if diagnosis.findings:
        raise typer.Exit(FOUND_WRONG)
