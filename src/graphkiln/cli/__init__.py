"""The `graphkiln` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import logging
import os
import sys

import typer

from graphkiln.cli import bench, build, check, convert, export, inspect, run, serve
from graphkiln.errors import GraphkilnError, VerificationError

UNUSABLE_INPUT = 2

app = typer.Typer(
    help="Build fast engines from TensorFlow models, and serve them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(inspect.inspect)
app.command()(check.check)
app.command()(build.build)
app.command()(run.run)
app.command()(bench.bench)
app.command()(export.export)
app.command()(convert.convert)
app.command(cls=serve.ServeCommand)(serve.serve)


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("graphkiln").setLevel(logging.INFO)
    # Where TensorFlow is needed, its notices would bury the command's own output.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    try:
        app()
    except GraphkilnError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(check.FOUND_WRONG if isinstance(error, VerificationError) else UNUSABLE_INPUT)
