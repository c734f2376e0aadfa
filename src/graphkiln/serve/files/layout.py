"""Finds models on disk, in Triton's layout or TensorFlow Serving's, and the versions of each that are to be served."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from graphkiln.errors import ModelError, listing
from graphkiln.formats.locate import SAVED_MODEL_FILES
from graphkiln.serve.errors import blame
from graphkiln.serve.files.config import ENSEMBLE, PLATFORMS, Config, file_inside, read_config, read_text, triton
from graphkiln.serve.files.mirror import Fetch, is_file_name, local_path, origin_of, read_through, with_urls
from graphkiln.serve.files.store import Location, Url, list_folders
from graphkiln.serve.settings import Settings

_ENGINE_FILE = "model.engine"
_MODEL_FILES = {"model.savedmodel": PLATFORMS["saved_model"], "model.graphdef": PLATFORMS["graphdef"]}
_STRAY_FOLDERS = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_STRAY_FILES = (".DS_Store", "._", "Thumbs.db", "desktop.ini")  # A file manager writes them on a mere visit.

Origin = Literal["repository", "base path", "lone"]


class NoVersionError(ModelError):
    """A model's folder has no version yet."""


@dataclass(frozen=True)
class Home:
    """Where a model is kept: a folder of versions or, for a lone model, the model itself."""

    name: str
    path: Path
    origin: Origin
    version_policy: Any = None
    version_labels: Mapping[str, int] = field(default_factory=dict)
    config_override: str | None = None


class FileStamp(NamedTuple):
    size: int
    written_ns: int
    touched_ns: int
    """The last change of status, since `cp -p` and `rsync` set the time of writing."""


@dataclass(frozen=True)
class Source:
    """What is on disk for one version of a model. Two are equal if nothing has changed in between."""

    config: Config
    version: int
    origin: Origin
    folder: Path
    """The model's folder, which holds the versions."""
    path: Path
    labels: Mapping[str, list[str]] = field(default_factory=dict)
    watched: Path | None = None
    """The version's folder, where a vocabulary may lie beside the model."""
    stamps: Mapping[Path, FileStamp] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"model {self.config.name!r} version {self.version}"

    @property
    def is_tensorflow_serving_layout(self) -> bool:
        return self.origin != "repository" or self.path.parent == self.folder

    @property
    def is_saved_model(self) -> bool:
        return self.path.name in SAVED_MODEL_FILES or _is_saved_model(self.path)

    def has_changed(self) -> bool:
        return self.watched is not None and self.stamps != _stamps(self.watched)


def lone_home(path: Path, name: str | None) -> Home:
    def look(fetch: Fetch) -> None:
        for marker in SAVED_MODEL_FILES:
            fetch(path / marker)
        if not _holds_versions(path):
            fetch(path)

    read_through(path, look)
    if isinstance(place := origin_of(path), Url) and path.is_dir() and not any(path.iterdir()):
        raise ModelError(f"Cannot read {place}: nothing is stored there.")
    own_name = Path(os.path.abspath(path)).name if path.is_dir() else path.stem  # noqa: PTH100 (a link keeps its name)
    return Home(name or own_name, path, "base path" if _holds_versions(path) else "lone")


def _holds_versions(path: Path) -> bool:
    return path.is_dir() and not _is_saved_model(path) and bool(_numbered_folders(path))


def repository_homes(repositories: Sequence[Location]) -> list[Home]:
    homes = []
    for repository in repositories:
        with blame(f"the repository {repository}"):
            homes += [Home(name, local_path(repository / name), "repository") for name in _folder_names(repository)]
    check_names(homes)
    return homes


def check_names(homes: Sequence[Home]) -> None:
    seen: dict[str, Home] = {}
    for home in homes:
        if (other := seen.setdefault(home.name, home)) is not home:
            raise name_clash(other, home)


def name_clash(one: Home, other: Home) -> ModelError:
    return ModelError(with_urls(f"Two models are named {one.name!r}: {one.path} and {other.path}."))


def read_sources(home: Home, settings: Settings) -> list[Source]:
    """The versions that the model's policy selects, newest first."""
    if home.origin == "lone":
        config = triton.ModelConfig(name=home.name, version_policy={"latest": {"num_versions": 1}})
        return [Source(config, 1, home.origin, home.path.parent, home.path)]
    with blame(f"model {home.name!r}"):
        return read_through(home.path, lambda fetch: list(_sources(home, settings, fetch)))


def _sources(home: Home, settings: Settings, fetch: Fetch) -> Iterator[Source]:
    fetch(home.path / "config.pbtxt")
    if settings.model_config_name:
        fetch(home.path / "configs")
    config = read_config(home.path, settings.model_config_name, home.config_override)
    if home.origin == "repository" and config.name not in ("", home.name):
        raise ModelError(f"Its config names it {config.name!r}, but the name must be that of its folder.")
    config.name = home.name
    if home.version_policy is not None:
        config.version_policy.CopyFrom(home.version_policy)
    if config.model_warmup:
        fetch(home.path / "warmup")
    labels = _read_labels(home.path, config, fetch)
    folders = _version_folders(home, config, fetch)
    for number in _choose(folders, config.version_policy):
        fetch(folder := folders[number])
        yield Source(
            config, number, home.origin, home.path, _model_path(folder, config), labels, folder, _stamps(folder)
        )


def _stamps(version_folder: Path) -> dict[Path, FileStamp]:
    stamps = {}
    for folder, inner, names in os.walk(version_folder, followlinks=True):
        inner[:] = [name for name in inner if not name.startswith(_STRAY_FOLDERS)]
        for name in (name for name in names if not name.startswith(_STRAY_FILES)):
            with suppress(FileNotFoundError):  # A copy's temporary file may go at any moment.
                status = Path(folder, name).stat()
                stamps[Path(folder, name)] = FileStamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return stamps


def _folder_names(folder: Location) -> list[str]:
    names = (
        list_folders(folder) if isinstance(folder, Url) else [path.name for path in folder.iterdir() if path.is_dir()]
    )
    return sorted(name for name in names if is_file_name(name) and not name.startswith(_STRAY_FOLDERS))


def _is_saved_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in SAVED_MODEL_FILES)


def _read_labels(folder: Path, config: Config, fetch: Fetch) -> dict[str, list[str]]:
    files = {each.name: file_inside(folder, each.label_filename) for each in config.output if each.label_filename}
    for file in files.values():
        fetch(file)
    # Not splitlines(), which would also break a label at a form feed or a Unicode separator.
    lines = {name: read_text(file).split("\n") for name, file in files.items()}
    if empty := [files[name] for name, each in lines.items() if not "".join(each).strip()]:
        raise ModelError(f"The label file {empty[0]} is empty.")
    return {name: [line.rstrip(" \t") for line in each] for name, each in lines.items()}


def _numbered_folders(folder: Path) -> list[Path]:
    return [folder / name for name in _folder_names(folder) if re.fullmatch("[0-9]{1,18}", name)]


def _version_folders(home: Home, config: Config, fetch: Fetch) -> dict[int, Path]:
    found = _numbered_folders(home.path)
    # Triton passes over `02`, so where it would find a version to serve, we must find the same one.
    unpadded = [path for path in found if not re.match("0.", path.name)]
    if home.origin == "repository" and 0 < len(unpadded) < len(found):
        for path, marker in itertools.product(found, SAVED_MODEL_FILES):
            fetch(path / marker)
        found = found if any(map(_is_saved_model, found)) else unpadded
    folders: dict[int, Path] = {}
    for path in found:
        if (other := folders.setdefault(int(path.name), path)) != path:
            raise ModelError(f"The folders {other.name!r} and {path.name!r} are both version {int(path.name)}.")
    if not folders and config.platform == ENSEMBLE:
        return {1: home.path}  # Its version folder is empty, so Git and object stores lose it.
    if not folders:
        raise NoVersionError(f"{home.path} has no version folder. The model belongs in one with a number, such as 1/.")
    return folders


def _choose(folders: Mapping[int, Path], policy: Any) -> list[int]:
    found = sorted(folders, reverse=True)
    if policy.HasField("all"):
        return found
    if policy.HasField("specific"):
        wanted = sorted(set(policy.specific.versions), reverse=True)
        if not wanted or not set(wanted) <= set(found):
            raise ModelError(f"Its version policy asks for the versions {wanted}, but it has {found}.")
        return wanted
    policy.latest.num_versions = policy.latest.num_versions or 1
    return found[: policy.latest.num_versions]


def _model_path(folder: Path, config: Config) -> Path:
    """Where a version's model is. Failing that, the folder itself, which may be a SavedModel."""
    return next((path for path in _candidates(folder, config) if path.exists()), folder)


def _candidates(folder: Path, config: Config) -> list[Path]:
    if config.default_model_filename:
        return [file_inside(folder, config.default_model_filename)]
    names = [name for name, platform in _MODEL_FILES.items() if config.platform in ("", platform)]
    return [folder / name for name in (_ENGINE_FILE, *names)]


def require_model(source: Source) -> None:
    if source.origin != "lone" and source.path.parent == source.folder and not _is_saved_model(source.path):
        names = [path.name for path in _candidates(source.path, source.config)]
        raise ModelError(f"{source.path} holds no model. Looked for {listing([*names, SAVED_MODEL_FILES[0]])}.")


def require_whole_rewrite(served: Source, source: Source) -> None:
    """Refuse a SavedModel that is partly written over `served`: a new graph may well run on the old weights.

    A file that has stayed belongs to the writing that it is nearer to in time. That is the new one if `served` was
    itself read halfway. The shards of the variables need no looking at, since the index has their checksums.
    """
    singles = {source.path / name for name in (*SAVED_MODEL_FILES, "variables/variables.index")}
    times = {
        file: (served.stamps[file].written_ns, source.stamps[file].written_ns)
        for file in sorted(served.stamps.keys() & source.stamps.keys())
        if file in singles or file.is_relative_to(source.path / "assets")
    }
    rewritten = {file: (old, new) for file, (old, new) in times.items() if old != new}
    for (file, (old, new)), (other, (was, now)) in itertools.product(rewritten.items(), times.items()):
        if was == now and abs(now - old) <= abs(now - new):
            advice = "Write all of the model's files, or give it a new version number"
            raise ModelError(f"{file} has been written over, but {other.relative_to(source.path)} has not. {advice}.")
