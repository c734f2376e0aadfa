"""Compile kernels in worker processes. That uses every core, and keeps LLVM apart from TensorFlow's own."""

import hashlib
import linecache
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, Self

from graphkiln.errors import DeviceError

_IDLE_SECONDS = 20  # after which a worker exits


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    types: tuple[str, ...]
    aligned: tuple[bool, ...]
    """For each parameter, whether it is a multiple of 16."""
    warps: int
    stages: int
    capability: int
    contracts: bool
    """Whether a product and a sum may become one instruction."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(astuple(self)).encode()).hexdigest()[:32]

    def define(self, names: Mapping[str, Any]) -> Any:
        """The function, with `names` as its globals. The language reads its source back through `linecache`."""
        path, scope = f"<{self.digest}>", {**names, "__name__": self.name}
        linecache.cache[path] = len(self.source), None, self.source.splitlines(keepends=True), path
        exec(compile(self.source, path, "exec"), scope)
        return scope[self.name]


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    shared_memory: int

    def __bytes__(self) -> bytes:
        return self.shared_memory.to_bytes(4, "little") + self.cubin

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls(content[4:], int.from_bytes(content[:4], "little"))


def compile_all(kernels: Sequence[Kernel]) -> Iterator[Binary | str]:
    """For each kernel, its binary or the compiler's complaint."""
    from joblib.externals import loky

    settings = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    pool = loky.get_reusable_executor(timeout=_IDLE_SECONDS, env=settings, initializer=os.nice, initargs=(5,))
    try:
        yield from pool.map(_compile, kernels)
    except loky.BrokenProcessPool:
        raise DeviceError("The kernel compiler was killed. The machine may have run out of memory.") from None


def _compile(kernel: Kernel) -> Binary | str:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.language.extra import cuda

    names = {"jit": triton.jit, "tl": triton.language, "libdevice": cuda.libdevice, "cuda": cuda}
    function = kernel.define(names)
    hints = {(index,): [["tt.divisibility", 16]] for index, aligned in enumerate(kernel.aligned) if aligned}
    source = ASTSource(function, dict(zip(function.arg_names, kernel.types, strict=True)), attrs=hints)
    # The language's own cache would keep every intermediate form, at a megabyte for each kernel.
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        try:
            options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": kernel.contracts}
            compiled = triton.compile(source, GPUTarget("cuda", kernel.capability, 32), options)
        except Exception as error:
            return f"{error} {error.__cause__ or ''}"
        return Binary(compiled.asm["cubin"], compiled.metadata.shared)
