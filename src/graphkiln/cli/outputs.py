"""What commands write and print."""

from collections.abc import Mapping
from pathlib import Path

from graphkiln.errors import InputError
from graphkiln.writing import check_writable

_NEVER_PART_OF_A_MODEL = (".engine", ".npz")


def check_destination(output: Path, *sources: Path) -> None:
    """Refuse before the work is done, and never write over what a command reads."""
    check_writable(output)
    for source in sources:
        if output.exists() and source.exists():
            inside = output.resolve().is_relative_to(source.resolve()) and output.suffix not in _NEVER_PART_OF_A_MODEL
            if inside or output.samefile(source):
                raise InputError(f"Writing {output} would destroy {source}. Choose another name.")


def print_signature(inputs: Mapping[str, object], outputs: Mapping[str, object]) -> None:
    for role, specs in (("Input", inputs), ("Output", outputs)):
        for name, spec in specs.items():
            print(printable(f"{role:11}{name}: {spec}"))


def printable(line: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)
