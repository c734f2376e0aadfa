"""Run the command line in this process."""

import logging
import sys

import pytest

from graphkiln import cli


def run_command(capsys, *arguments):
    """Its exit status, and what it printed to each stream."""
    loggers = [logging.getLogger(name) for name in ("graphkiln", "graphkiln.engine.pipeline")]
    levels = [logger.level for logger in loggers]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["graphkiln", *map(str, arguments)])
        cli.main()
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)
    return stop.value.code or 0, *capsys.readouterr()
