"""The commands on the page about deployment."""

import re
import shlex

from tests.support.paths import ROOT

_BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
LINES = [line for block in _BLOCKS for line in block.splitlines()]


def arguments(program, telling):
    """What follows `program` in the one command that has the text `telling`."""
    [line] = [line for line in LINES if line.startswith(program) and telling in line]
    return shlex.split(line.removeprefix(program))
