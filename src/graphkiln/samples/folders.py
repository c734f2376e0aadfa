"""Which of a folder's files are its samples."""

import logging
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from graphkiln.errors import InputError, counted, listing
from graphkiln.samples.arrays import ARRAY_SUFFIXES
from graphkiln.samples.pictures import Pictures
from graphkiln.samples.records import WARM_UP_FILE
from graphkiln.samples.requests import REQUEST_SUFFIXES

_RECORD_NAME = re.compile(r"(\.(tf)?rec(ord)?s?|\d-of-\d+)(\.gz)?$", re.IGNORECASE)

log = logging.getLogger(__name__)


def sample_files(folder: Path, pictures: Pictures) -> list[Path]:
    """The files of one form, by name. Notes and annotations often lie beside samples, and are passed over."""
    files = sorted(_walk(folder))

    def having(test: Callable[[Path], object]) -> list[Path]:
        return list(filter(test, files))

    whole = having(pictures.takes)
    records = having(lambda file: _RECORD_NAME.search(file.name))
    arrays = having(lambda file: file.suffix.lower() in ARRAY_SUFFIXES)
    keyed = [file for file in arrays if _has_keys(file, pictures)]
    requests = having(lambda file: file.suffix.lower() in REQUEST_SUFFIXES)
    warm_up = having(lambda file: file.name == WARM_UP_FILE)
    usable = whole if pictures.suit_the_model else []
    if usable and not warm_up and (rivals := records or keyed):
        raise InputError(
            f"{folder} holds both pictures and {rivals[0].relative_to(folder)}, and either may be the samples. "
            "Give that file itself, or move one of them away."
        )
    if not (found := warm_up or usable or records or keyed or arrays or requests or whole):
        raise InputError(f"There are no samples in {folder}: no pictures, TFRecords, .npz, .npy or .json files.")
    if not warm_up and (others := sorted(set(files) - set(found))):
        names = listing((str(file.relative_to(folder)) for file in others), 3)
        log.info("Taking %s from %s, and passing over %s.", counted(found, "file"), folder, names)
    return found


def _walk(folder: Path) -> Iterator[Path]:
    """Leaves out what is hidden. Follows links, since the classes of a data set are often linked in."""
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        is_new = (real := Path(parent).resolve()) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        yield from (Path(parent, name) for name in names if is_new and not name.startswith("."))


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot read the samples {error.filename}: {error.strerror}.")


def _has_keys(file: Path, pictures: Pictures) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return {f"{name}.npy" for name in pictures.specs} <= set(archive.namelist())
    return False
