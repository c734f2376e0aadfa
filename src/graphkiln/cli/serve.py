"""`graphkiln serve`."""

from pathlib import Path
from typing import Annotated

import typer

from graphkiln.cli.options import Options, takes_model_options


@takes_model_options
def serve(
    options: Options,
    model: Annotated[Path | None, typer.Argument(metavar="[MODEL]")] = None,
) -> None:
    """Serve models to Triton and TF Serving clients."""
