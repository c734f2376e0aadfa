"""Read the commands and the code out of a page."""

import re
import shlex
from dataclasses import dataclass

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_LIKE_A_COMMAND = re.compile(r"^(\$|curl|graphkiln|pip|pytest|python) ", re.MULTILINE)


@dataclass(frozen=True)
class Command:
    words: list[str]
    status: int
    """Other than 0 where a comment says "exits with N"."""
    shown: str
    """The output that a console block shows, in which `...` stands for anything."""

    def __str__(self):
        return " ".join(self.words)


def steps(page):
    """Each `Command`, and each block of Python as its text, in order."""
    for language, text in _FENCED.findall(page.read_text()):
        assert language or not _LIKE_A_COMMAND.search(text), f"Mark this as sh or console, so that it runs:\n{text}"
        text = text.replace("\\\n", " ")
        if language == "python":
            yield text
        elif language == "sh":
            for line in text.splitlines():
                yield from _commands(line, "")
        elif language == "console":
            for exchange in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                yield from _commands(*exchange.split("\n", 1))


def _commands(line, shown):
    status = re.search(r"# exits with (\d)", line)
    for part in line.split(" && "):
        if words := shlex.split(part, comments=True):
            yield Command([words[0].removeprefix(".venv/bin/"), *words[1:]], int(status[1]) if status else 0, shown)
