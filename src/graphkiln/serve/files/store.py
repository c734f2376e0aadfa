"""Reads object storage through fsspec, by the URLs that Triton and TensorFlow Serving take."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from graphkiln.errors import InputError, ModelError, UnsupportedError, install_command

_EXTRAS = {"s3": "s3", "gs": "gcs"}
_CREDENTIALS = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a role",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or give the machine a service account",
}
_TRITON_ENDPOINT = re.compile(r"(?P<scheme>https?://)?(?P<host>[\w.-]+:\d+)/(?P<path>.*)")

# It would log a traceback, at every poll, for the error that it also raises.
logging.getLogger("gcsfs").setLevel(logging.CRITICAL)


class Stamp(NamedTuple):
    """Differs whenever an object is written anew."""

    size: int
    edition: str | None
    written: datetime | None


@dataclass(frozen=True)
class Url:
    """An object, or the prefix that stands for a folder."""

    scheme: str
    path: str
    """The bucket, and then the key."""
    endpoint: str = ""

    def __str__(self) -> str:
        host = f"{self.endpoint.removeprefix('http://')}/" if self.endpoint else ""
        return f"{self.scheme}://{host}{self.path}"

    def __truediv__(self, name: str) -> "Url":
        return replace(self, path=f"{self.path}/{name}".rstrip("/"))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return replace(self, path=self.path.rpartition("/")[0] or self.path)

    def is_within(self, other: "Url") -> bool:
        same_store = (self.scheme, self.endpoint) == (other.scheme, other.endpoint)
        return same_store and f"{self.path}/".startswith(f"{other.path}/")


Location = Path | Url


def location(text: str) -> Location:
    """What a flag or a list of models names."""
    if not (match := re.fullmatch(r"(\w+)://(.*)", text)):
        return Path(text)
    scheme, path, endpoint = match[1].lower(), match[2], ""
    if scheme not in _EXTRAS:
        raise UnsupportedError(f"graphkiln reads s3:// and gs://, but not {scheme}://. Mount or copy it to a folder.")
    if "@" in path.partition("/")[0]:
        raise InputError(f"A URL of {scheme}:// cannot hold credentials. {_CREDENTIALS[scheme]}.")
    if scheme == "s3" and (own := _TRITON_ENDPOINT.fullmatch(path)):
        endpoint, path = (own["scheme"] or "http://") + own["host"], own["path"]
    parts = [part for part in path.split("/") if part]
    if not parts or not re.fullmatch(r"[\w.-]+", parts[0]) or {".", ".."} & set(parts):
        forms = f"{scheme}://BUCKET/FOLDER" + " or s3://HOST:PORT/BUCKET/FOLDER" * (scheme == "s3")
        raise InputError(f"Cannot read the URL {text}. Write it as {forms}, with no '.' or '..' for a folder.")
    return Url(scheme, "/".join(parts), endpoint)


def list_folders(url: Url) -> list[str]:
    with _reading(url) as store:
        entries = store.ls(url.path, detail=True)
    names = {_key(url, entry["name"]).rstrip("/") for entry in entries if entry["type"] == "directory"}
    return sorted(names - {""})


def list_objects(url: Url) -> dict[str, Stamp]:
    """Everything below `url`, by the rest of its key. If `url` is itself an object, that has the key ''."""
    with _reading(url) as store:
        if not (found := store.find(url.path, detail=True)):
            _require_bucket(store, url)
    return {_key(url, name): _stamp(entry) for name, entry in found.items()}


def _stamp(entry: dict[str, Any]) -> Stamp:
    """Of each pair, S3 has the first, and Google Cloud Storage the second."""
    edition, written = entry.get("ETag") or entry.get("generation"), entry.get("LastModified") or entry.get("mtime")
    return Stamp(entry["size"], edition, written)


def download(url: Url, path: Path) -> None:
    with _reading(url) as store:
        path.parent.mkdir(parents=True, exist_ok=True)
        store.get_file(url.path, str(path))  # Unlike `get`, it takes no key for a pattern.


def _key(url: Url, name: str) -> str:
    return name.removeprefix("/").removeprefix(url.path).removeprefix("/")


def _require_bucket(store: Any, url: Url) -> None:
    bucket = url.path.partition("/")[0]
    try:
        with suppress(PermissionError):  # One may be allowed to list a prefix only.
            store.ls(bucket)
    except FileNotFoundError:
        raise ModelError(f"Cannot read {url}: there is no bucket {bucket!r}.") from None


@contextmanager
def _reading(url: Url) -> Iterator[Any]:
    try:
        import fsspec

        store = fsspec.filesystem(url.scheme, use_listings_cache=False, **_options(url))
        try:
            yield store
        except FileNotFoundError:
            _require_bucket(store, url)
            raise ModelError(f"Cannot read {url}: nothing is stored there.") from None
    except ImportError:
        mend = install_command(_EXTRAS[url.scheme])
        raise UnsupportedError(f"Reading {url} needs a client for that store. Add it with: {mend}") from None
    except ModelError:
        raise
    except Exception as error:  # The clients' errors have no base in common.
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        is_denied = isinstance(error, PermissionError) or re.search(r"(?i)credentials|forbidden|, 401$", reason)
        advice = f" {_CREDENTIALS[url.scheme]} that may list and read it." if is_denied else ""
        raise ModelError(f"Cannot read {url}: {reason}.{advice}") from None


def _options(url: Url) -> dict[str, Any]:
    if url.scheme != "s3":
        return {}
    # The AWS client knows neither S3_ENDPOINT nor AWS_REGION, which TensorFlow Serving's users have set.
    endpoint = url.endpoint or os.environ.get("S3_ENDPOINT")
    if endpoint and "://" not in endpoint:
        endpoint = f"{'http' if os.environ.get('S3_USE_HTTPS') == '0' else 'https'}://{endpoint}"
    return {
        "endpoint_url": endpoint or None,
        "client_kwargs": {"region_name": os.environ.get("AWS_REGION") or None},
        "config_kwargs": {"retries": {"total_max_attempts": 1}},  # s3fs has tries of its own, and they would multiply.
    }
