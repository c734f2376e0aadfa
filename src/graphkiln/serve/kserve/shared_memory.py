"""Triton's system shared memory: tensors that a client on this machine leaves in /dev/shm.

Regions are read and written as files. A mapping would let a client crash the server by shrinking one.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple

from graphkiln.errors import InputError
from graphkiln.serve.core.catalog import Region
from graphkiln.serve.errors import NotFoundError, TooLargeError
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.json_data import member

_FOLDER = Path("/dev/shm")


class Place(NamedTuple):
    """Where one tensor lies. The offset is from the start of the client's file."""

    key: str
    offset: int
    size: int

    def read(self) -> memoryview:
        with self.opened(os.O_RDONLY) as descriptor:
            return memoryview(os.pread(descriptor, self.size, self.offset))

    def write(self, name: str, data: memoryview) -> None:
        if len(data) > self.size:
            raise InputError(f"Output {name!r} takes {len(data)} bytes, but has {self.size} in shared memory.")
        with self.opened(os.O_WRONLY) as descriptor:
            if os.pwrite(descriptor, data, self.offset) < len(data):
                raise InputError(f"There is no room for output {name!r} in shared memory.")

    @contextmanager
    def opened(self, mode: int) -> Iterator[int]:
        if not re.fullmatch("/?[^/\0]+", self.key):
            raise InputError(f"The shared memory key {self.key!r} must be a name, with no slash but a leading one.")
        descriptor = None
        try:
            descriptor = os.open(_FOLDER / self.key.lstrip("/"), mode | os.O_NOFOLLOW | os.O_NONBLOCK)
            status = os.fstat(descriptor)
            if not S_ISREG(status.st_mode) or status.st_size < self.offset + self.size:
                raise InputError(f"The shared memory {self.key!r} has fewer than {self.offset + self.size} bytes.")
            yield descriptor
        except OSError as error:
            raise InputError(f"Unable to use the shared memory {self.key!r}: {error.strerror}.") from None
        finally:
            if descriptor is not None:
                os.close(descriptor)


async def register(frontend: Frontend, region: Region) -> None:
    if not frontend.settings.allow_client_shm:
        raise InputError("Client shared memory is disabled. Start the server with --allow-client-shm.")
    if not region.name or min(region.offset, region.byte_size) < 0:
        raise InputError("A shared memory region needs a name, and an offset and a byte_size of 0 or more.")
    with Place(region.key, region.offset, region.byte_size).opened(os.O_RDONLY):
        await frontend.core.register_region(region)


def status(frontend: Frontend, name: str) -> list[dict[str, Any]]:
    """Of one region or, with no name, of all."""
    return [each._asdict() for each in ([_region(frontend, name)] if name else frontend.catalog.regions.values())]


def place_of(frontend: Frontend, parameters: Mapping[str, Any], owner: str) -> Place | None:
    if "shared_memory_region" not in parameters:
        return None
    region = _region(frontend, member(parameters, "shared_memory_region", str, owner))
    offset = member(parameters, "shared_memory_offset", int, owner, 0)
    size = member(parameters, "shared_memory_byte_size", int, owner)
    if min(offset, size) < 0 or offset + size > region.byte_size:
        raise InputError(f"The bytes of {owner} do not lie within the {region.byte_size} of region {region.name!r}.")
    if size > frontend.settings.max_held_bytes:
        raise TooLargeError(f"The shared memory of {owner} is larger than {frontend.settings.max_held_bytes:,} bytes.")
    return Place(region.key, region.offset + offset, size)


def _region(frontend: Frontend, name: str) -> Region:
    if name not in frontend.catalog.regions:
        raise NotFoundError(f"Unable to find system shared memory region: {name!r}.")
    return frontend.catalog.regions[name]
