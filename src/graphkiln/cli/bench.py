"""`graphkiln bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import graphkiln
from graphkiln.cli.options import Model, Options, takes_model_options


@takes_model_options
def bench(
    model: Model,
    options: Options,
    samples: Annotated[Path | None, typer.Option(help="Inputs to time, as an .npz. By default, random ones.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep calling.")] = 2.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time a model, and show where a call's time goes."""
    from graphkiln.engine.bench import measure
    from graphkiln.samples import open_samples
    from graphkiln.samples.probes import random_inputs

    engine = graphkiln.load(model, **options)
    if samples:
        inputs = next(open_samples(samples, engine.model, engine.ranges).calls())
    else:
        inputs = random_inputs(engine.inputs, engine.ranges)
    timing = measure(engine, inputs, seconds)
    print(json.dumps(asdict(timing), indent=2) if as_json else timing)
