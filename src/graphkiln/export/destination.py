"""Where an export goes. It appears there whole and verified, or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphkiln.errors import InputError
from graphkiln.formats.locate import model_files
from graphkiln.writing import check_writable


def check_destination(output: Path, source: Path, *, is_folder: bool) -> None:
    """A folder's parents are made with it, as for `models/classifier/1`."""
    if not is_folder:
        check_writable(output)
    elif output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"Cannot write the folder {output}: something is already there. Remove it, or choose another.")
    if output.exists() and any(map(output.samefile, model_files(source))):
        raise InputError(f"Writing {output} would destroy the model. Choose another name.")


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """A path to write a file or a folder at. At the end it becomes `output`, and what lies beside it moves too."""
    output = output.resolve()
    try:
        with tempfile.TemporaryDirectory(".partial", ".", _nearest_parent(output)) as folder:
            yield Path(folder, output.name)
            output.parent.mkdir(parents=True, exist_ok=True)
            for path in sorted(Path(folder).iterdir(), key=lambda each: each.name == output.name):
                path.replace(output.with_name(path.name))
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror or error}.") from None


def _nearest_parent(output: Path) -> Path:
    return next(filter(Path.exists, output.parents), output.parent)
