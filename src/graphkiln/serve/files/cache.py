"""Built engines, kept on disk under a hash of everything that went into them. Servers may share the folder."""

import fcntl
import functools
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy
import onnx
import onnx_ir
import onnxruntime

import graphkiln
from graphkiln.engine import Engine
from graphkiln.engine.file import is_engine
from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.formats.locate import locate, model_files
from graphkiln.runtime.devices import has_driver
from graphkiln.serve.files.mirror import with_urls

T = TypeVar("T")

log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 20 << 30

_LONGEST_WAIT_SECS = 1800  # for a builder that neither ends nor dies
_FILE_READING_OPS = (b"InitializeTableFromTextFile", b"ReadFile")


def load_engine(
    path: Path, options: Mapping[str, Any], prepare: Callable[[Engine], T], cache: Path | None, verifies: bool = False
) -> T:
    """What `prepare` makes of a model's engine. The engine is built only if `cache` does not hold it."""

    def make() -> Engine:
        log.info("Building an engine from %s.", with_urls(str(path)))
        return (_verified if verifies else graphkiln.load)(path, **options)

    if is_engine(locate(path)):
        return prepare(graphkiln.load(path, **options))
    if cache is None:
        return prepare(make())
    key = {**options, "verifies": verifies, "gpu": has_driver()}
    entry = _entry(cache, path, key)

    def build() -> T:
        engine = make()
        prepared = prepare(engine)  # first, so that the kernels that it compiles are kept too
        if entry == _entry(cache, path, key):  # or the files changed while they were read
            _store(engine, entry)
        return prepared

    with _turn_to_build(entry):
        if not os.path.exists(entry):  # noqa: PTH110 (it never raises)
            return build()
    try:
        engine = graphkiln.load(entry, device=options.get("device", "auto"))
    except ModelError as error:
        log.warning("The cached engine of %s is unusable. %s", with_urls(str(path)), error)
        with _turn_to_build(entry):
            return build()
    with suppress(OSError):  # A cache may be mounted read-only.
        os.utime(entry)
    return prepare(engine)


@contextmanager
def _turn_to_build(entry: Path) -> Iterator[None]:
    """Wait until no other server is building `entry`. The kernel frees the lock of one that is killed."""
    lock = entry.with_suffix(".lock")
    with ExitStack() as held:
        with suppress(OSError):  # Without a lock the work may be done twice, but an entry is still whole or absent.
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _acquire(held.enter_context(lock.open("a")), entry)
            held.callback(_drop_once_built, lock, entry)
            for left_by_the_killed in entry.parent.glob(f".{entry.stem}*.partial"):
                left_by_the_killed.unlink()
        yield


def _drop_once_built(lock: Path, entry: Path) -> None:
    """Any sooner, those who wait would hold one file, and a newcomer another."""
    with suppress(OSError):
        if entry.exists():
            lock.unlink()


def _acquire(lock: IO[str], entry: Path) -> None:
    for tries in range(_LONGEST_WAIT_SECS * 10):
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if tries == 1:
            log.info("Waiting for another server, which is building the same engine in %s.", entry.parent)
        time.sleep(0.1)
    raise TimeoutError


def _verified(path: Path, **options: Any) -> Engine:
    """Whatever is found is in the engine's report, for the server to judge. TensorFlow stays out of its process."""
    engine = graphkiln.build(path, force=True, reference="graph", **options)
    assert engine.report
    engine.record(replace(engine.report, forced=False), engine.calibration)
    return engine


def _entry(cache: Path, path: Path, options: Mapping[str, Any]) -> Path:
    graph_file = locate(path)
    files = _digest(graph_file.parent, source_files(graph_file))
    recipe = repr((_own_code(), files, sorted(options.items())))
    return cache / f"{hashlib.sha256(recipe.encode()).hexdigest()}.engine"


def source_files(graph_file: Path) -> list[Path]:
    """Every file that may go into the engine."""
    return sorted({*model_files(graph_file), *_possible_assets(graph_file)})


def _possible_assets(graph_file: Path) -> list[Path]:
    """An engine holds the vocabularies that its graph reads, and a graph may compute their names."""
    content = graph_file.read_bytes()
    if not any(op in content for op in _FILE_READING_OPS):
        return []
    beside = [*graph_file.parent.iterdir(), *graph_file.with_name("assets").rglob("*")]
    return [path for path in beside if path.is_file() and os.access(path, os.R_OK)]


def _digest(root: Path, files: Iterable[Path]) -> list[tuple[Path, str]]:
    digests = []
    for file in files:
        with file.open("rb") as stream:
            digests.append((file.relative_to(root), hashlib.file_digest(stream, "sha256").hexdigest()))
    return digests


@functools.cache
def _own_code() -> list[object]:
    """Any change to graphkiln may change an engine, and an install from Git does not change the version."""
    root = Path(graphkiln.__file__).parent
    files = sorted([*root.rglob("*.py"), *root.rglob("*.binpb")])
    return [_digest(root, files), *(library.__version__ for library in (numpy, onnx, onnx_ir, onnxruntime))]


def _store(engine: Engine, entry: Path) -> None:
    try:
        engine.save(entry)
    except (OSError, GraphkilnError) as error:
        log.warning("The engine will be built again at the next start, since it cannot be cached: %s", error)
    held = 0
    with suppress(OSError):  # Another server may be making room too.
        for other in sorted(entry.parent.glob("?" * 64 + ".engine"), key=lambda path: -path.stat().st_mtime):
            held += other.stat().st_size
            if held > MAX_CACHE_BYTES and other != entry:
                other.unlink()
