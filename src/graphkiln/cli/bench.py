"""`graphkiln bench`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

import graphkiln
from graphkiln.cli.options import AsJson, Model, Options, Resize, SamplesPath, Scaling, takes_model_options
from graphkiln.cli.outputs import printable


@takes_model_options
def bench(
    model: Model,
    options: Options,
    samples: SamplesPath = None,
    scaling: Scaling = None,
    resize: Resize = "stretch",
    batch: Annotated[int | None, typer.Option(min=1, max=2**16, help="The rows in each call.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep calling.")] = 2.0,
    as_json: AsJson = False,
) -> None:
    """Time a model, and show where a call's time goes. With no samples, the inputs are random."""
    from graphkiln.engine.bench import measure, timed_inputs
    from graphkiln.samples import open_samples

    engine = graphkiln.load(model, **options)
    opened = open_samples(samples, engine.model, engine.ranges, scaling=scaling, resize=resize) if samples else None
    timing = measure(engine, timed_inputs(engine, opened, batch), seconds)
    print(json.dumps(asdict(timing), indent=2) if as_json else "\n".join(map(printable, timing.lines())))
