"""Compile kernels in worker processes. That uses every core, and keeps LLVM apart from TensorFlow's own."""

import hashlib
import linecache
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, Self

from graphkiln.errors import DeviceError
from graphkiln.runtime.cuda import background

_IDLE_SECONDS = 20  # after which a worker exits


@dataclass(frozen=True)
class Teams:
    """For a kernel in Gluon, the language's lower level, whose warps have different jobs."""

    first_warps: int
    registers: int
    """For each thread at launch. The teams then share them out."""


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
    teams: Teams | None = None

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
        yield from background.mapped(pool, _compile, kernels)
    except loky.BrokenProcessPool:
        raise DeviceError("The kernel compiler was killed. The machine may have run out of memory.") from None


def _compile(kernel: Kernel) -> Binary | str:
    import triton
    from triton.backends.compiler import GPUTarget

    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": kernel.contracts}
    if kernel.teams:
        options |= {"num_warps": kernel.teams.first_warps, "maxnreg": kernel.teams.registers}
    # The language's own cache would keep every intermediate form, at a megabyte for each kernel.
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        try:
            compiled = triton.compile(_source(kernel), GPUTarget("cuda", kernel.capability, 32), options)
        except Exception as error:
            return _first_cause(error)
        return Binary(compiled.asm["cubin"], compiled.metadata.shared)


def _source(kernel: Kernel) -> Any:
    import triton
    from triton.compiler import ASTSource
    from triton.language.extra import cuda

    names = {"jit": triton.jit, "tl": triton.language, "libdevice": cuda.libdevice, "cuda": cuda}
    if kernel.teams:
        from triton.experimental import gluon
        from triton.experimental.gluon._runtime import GluonASTSource as ASTSource
        from triton.experimental.gluon.language.nvidia import hopper

        both = ModuleType("tl")  # so that a tail is the same text at either level
        vars(both).update(vars(triton.language) | vars(gluon.language))
        copy = getattr(hopper.async_copy, "async_load", hopper.async_copy.async_copy_global_to_shared)  # as in 3.6
        names |= {"jit": gluon.jit, "tl": both, "hopper": hopper, "copy_to_shared": copy}
    function = kernel.define(names)
    hints = {(index,): [["tt.divisibility", 16]] for index, aligned in enumerate(kernel.aligned) if aligned}
    return ASTSource(function, dict(zip(function.arg_names, kernel.types, strict=True)), attrs=hints)


def _first_cause(error: BaseException) -> str:
    return _first_cause(error.__cause__) if error.__cause__ else str(error)
