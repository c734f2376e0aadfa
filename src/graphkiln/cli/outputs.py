"""What commands write and print."""

from pathlib import Path

from graphkiln.errors import InputError

_NEVER_PART_OF_A_MODEL = (".engine", ".npz")


def check_destination(output: Path, *sources: Path) -> None:
    """Refuse before the work is done, and never write over what a command reads."""
    if output.is_dir():
        raise InputError(f"Cannot write {output}: it is a folder.")
    if not output.parent.is_dir():
        raise InputError(f"Cannot write {output}: there is no folder {output.parent}.")
    for source in sources:
        if output.exists() and source.exists():
            inside = output.resolve().is_relative_to(source.resolve()) and output.suffix not in _NEVER_PART_OF_A_MODEL
            if inside or output.samefile(source):
                raise InputError(f"Writing {output} would destroy {source}. Choose another name.")


def printable(line: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)
