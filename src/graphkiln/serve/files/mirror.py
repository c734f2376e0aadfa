"""Local copies of what is in object storage, so that the rest of the server deals in files alone.

Only what is asked for is fetched, since a bucket may hold years of versions.
"""

import functools
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TypeVar

from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.serve.files.store import Location, Stamp, Url, download, list_objects

T = TypeVar("T")

Fetch = Callable[[Path], None]
"""Makes sure that a file, or all of a folder, is on disk if it exists at all."""

log = logging.getLogger(__name__)

_SETTLE_SECS = 0.5  # An upload is one object after another, so a change is taken once none follows for this long.
_ROUNDS = 10
_DOWNLOADS_AT_ONCE = 8


class Mirror:
    def __init__(self, url: Url, path: Path) -> None:
        self.url, self._path = url, path
        self._held: dict[str, Stamp] = {}
        self._strays: set[str] = set()

    def read(self, reader: Callable[[Fetch], T]) -> T:
        """What `reader` makes of the copy, in which it finds the topmost folders and must fetch the rest."""
        pause = _SETTLE_SECS if self._held else 0
        for _ in range(_ROUNDS):
            before = dict(self._held)
            with naming_urls():
                result = self._read_once(reader)
            if self._held.items() <= before.items():  # Nothing was fetched, so the copy is as the store just listed it.
                return result
            time.sleep(pause)
            pause = _SETTLE_SECS
        raise ModelError(f"The files in {self.url} keep changing. An upload may be under way.")

    def discard(self) -> None:
        shutil.rmtree(self._path.parent, ignore_errors=True)
        self._held.clear()

    def _read_once(self, reader: Callable[[Fetch], T]) -> T:
        listed = self._list()
        self._keep({key for key, stamp in self._held.items() if listed.get(key) == stamp})
        if "" not in listed:
            self._show_folders({key.partition("/")[0] for key in listed if "/" in key})
        files = {key: stamp for key, stamp in listed.items() if not key.endswith("/")}
        needed: set[str] = set()

        def fetch(path: Path) -> None:
            prefix = "".join(f"{part}/" for part in path.relative_to(self._path).parts)
            needed.update(key for key in files if f"{key}/".startswith(prefix))
            self._download({key: files[key] for key in needed - self._held.keys()})

        result = reader(fetch)
        self._keep(needed)
        return result

    def _list(self) -> dict[str, Stamp]:
        """The objects that can be files. A key is any text, and must not lead out of the folder."""
        listed = list_objects(self.url)
        strays = {key for key in listed if key and not all(map(is_file_name, key.removesuffix("/").split("/")))}
        for key in sorted(strays - self._strays):
            log.warning("Passing over %r in %s, since that is no path inside a folder.", key, self.url)
        self._strays = strays
        # Some tools mark a folder with an empty object of its name.
        folders = {str(folder) for key in listed.keys() - strays if key for folder in PurePosixPath(key + "_").parents}
        is_object = listed.keys() == {""} and listed[""].size != 0
        kept = listed.keys() - strays - folders - (set() if is_object else {""})
        return {key: listed[key] for key in kept}

    def _keep(self, keys: set[str]) -> None:
        """Remove the other files. One that an engine has open stays as it was for that engine."""
        for key in self._held.keys() - keys:
            (self._path / key).unlink(missing_ok=True)
            del self._held[key]
            for folder in PurePosixPath(key).parents[:-2]:  # An empty model.savedmodel would hide a model.graphdef.
                if not any((self._path / folder).iterdir()):
                    (self._path / folder).rmdir()

    def _show_folders(self, names: set[str]) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        for folder in self._path.iterdir():
            if folder.is_dir() and folder.name not in names:
                shutil.rmtree(folder)
        for name in names:
            (self._path / name).mkdir(exist_ok=True)

    def _download(self, stamps: dict[str, Stamp]) -> None:
        def one(key: str) -> None:
            try:
                download(self.url / key, self._path / key)
            except GraphkilnError:
                if (self._path / key).is_file():
                    (self._path / key).unlink()
                raise
            if written := stamps[key].written:  # It tells which files belong together.
                os.utime(self._path / key, (written.timestamp(),) * 2)
            self._held[key] = stamps[key]

        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(one, stamps))


_mirrors: dict[Path, Mirror] = {}


def is_file_name(name: str) -> bool:
    return name not in ("", ".", "..") and "\0" not in name and len(os.fsencode(name)) < 256


def local_path(place: Location, owner: str = "") -> Path:
    """Where `place` is on disk, or will be once it is fetched. Each owner has a copy of its own."""
    if isinstance(place, Path):
        return place
    path = Path(_scratch().name, hashlib.sha256(repr((place, owner)).encode()).hexdigest()[:16], place.name)
    if path not in _mirrors:
        _mirrors[path] = Mirror(place, path)
    return path


def origin_of(path: Path) -> Location:
    return mirror.url if (mirror := _mirrors.get(path)) else path


def read_through(path: Path, reader: Callable[[Fetch], T]) -> T:
    """What `reader` makes of a path that `local_path` gave, as it now is."""
    return mirror.read(reader) if (mirror := _mirrors.get(path)) else reader(lambda _: None)


def discard(path: Path) -> None:
    if mirror := _mirrors.get(path):
        mirror.discard()


def with_urls(text: str) -> str:
    """`text`, with each copy called what its user calls it."""
    for path, mirror in list(_mirrors.items()):
        text = text.replace(str(path), str(mirror.url))
    return text


@contextmanager
def naming_urls() -> Iterator[None]:
    try:
        yield
    except GraphkilnError as error:
        raise type(error)(with_urls(str(error))) from None


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="graphkiln-", ignore_cleanup_errors=True)
