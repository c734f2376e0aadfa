"""Put a kernel's source together, and keep track of its arguments."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from graphkiln.ir.values import is_float, operands
from graphkiln.runtime.cuda.device.compiler import Kernel, Teams
from graphkiln.runtime.cuda.fusion import Group
from graphkiln.runtime.cuda.kernels.arithmetic import is_continuous
from graphkiln.runtime.cuda.kernels.tactic import Launch, Target
from graphkiln.runtime.cuda.kernels.types import pointer_type, widened
from graphkiln.runtime.cuda.views import View

ARGUMENTS = "ARGUMENTS"

_LARGEST_32_BIT_BUFFER = 2**30  # bytes, which leaves room for the offsets of a tile that overhangs
_LARGEST_SMALL_KERNEL = 24 << 20  # bytes

_FUNCTIONS = {
    "largest(a, b)": "tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "smallest(a, b)": "tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "product(a, b)": "a * b",
}


def _assembly(
    instructions: str, constraints: str, result: str, at_once: int = 1, pure: bool = True, operands: str = "x"
) -> str:
    return f'tl.inline_asm_elementwise("{instructions}", "{constraints}", [{operands}], tl.{result}, {pure}, {at_once})'


_FOUR_TO_INT8 = (
    "{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; "
    "cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4; "
    "cvt.pack.sat.s8.s32.b32 c, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, c; }"
)

# A byte in the low bits of 2**23 is a float already. The instruction that converts one is eight times as slow.
_BYTE_AS_FLOAT = "prmt.b32 ${0}, a, 0x4B000000, 0x754{0}; sub.f32 ${0}, ${0}, 8388736.0; "
_FOUR_FROM_INT8 = "{ .reg .b32 a; xor.b32 a, $4, 0x80808080; " + "".join(map(_BYTE_AS_FLOAT.format, range(4))) + "}"

# Of two 16-bit numbers, the larger has the larger high byte. So they serve for the odd bytes, and then the even ones.
_FOUR_LARGER_BYTES = (
    "{ .reg .b32 a, b, c; shl.b32 a, $1, 8; shl.b32 b, $2, 8; max.s16x2 a, a, b; max.s16x2 c, $1, $2; "
    "prmt.b32 $0, a, c, 0x7351; }"
)

# The interpreter has its own.
_INSTRUCTIONS = {
    "from_int8(x)": _assembly(_FOUR_FROM_INT8, "=r,=r,=r,=r,r", "float32", 4) + " if x.numel > 3 else x.to(tl.float32)",
    "larger_bytes(x, y)": _assembly(_FOUR_LARGER_BYTES, "=r,r,r", "int8", 4, operands="x, y"),
    "prefetch(x)": _assembly("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", "int32", pure=False),
    "quick_tanh(x)": _assembly("tanh.approx.f32 $0, $1;", "=r,r", "float32"),
    "to_bfloat16(x)": "x.to(tl.bfloat16)",
    "to_float8(x)": "x.to(tl.float8e4nv)",
    "to_int8(x)": _assembly(_FOUR_TO_INT8, "=r,r,r,r,r", "int8", 4),
    "to_tf32(x)": _assembly("cvt.rna.tf32.f32 $0, $1;", "=r,r", "float32"),
}


class Code:
    def __init__(self, group: Group, target: Target) -> None:
        self.target = target
        self._lines: list[str] = []
        self._functions: list[str] = []
        self._depth = 1
        self._arguments: list[View | int] = []
        self._pointers: dict[tuple[object, ...], str] = {}
        self._serial = 0
        self.compares_packed_numbers = target.capability >= 90 and not target.is_interpreted
        self._is_small = sum(buffer.nbytes for buffer in group.buffers) <= _LARGEST_SMALL_KERNEL
        # A fused multiply-add rounds once where TensorFlow rounds twice, and a floor would show that.
        self._contracts = all(is_continuous(node) or not is_float(operands(node)[0]) for node in group.nodes)
        largest = max(buffer.nbytes for buffer in group.buffers)
        self.is_wide = max(largest, group.frame.height * group.frame.width) > _LARGEST_32_BIT_BUFFER

    def write(self, text: str) -> None:
        self._lines += ["    " * self._depth + line for line in textwrap.dedent(text).strip("\n").splitlines()]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.write(header)
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def function(self, name: str, parameters: str) -> Iterator[None]:
        """One beside the kernel. It is called with `ARGUMENTS`, which stands for the kernel's own, and then these."""
        body, self._lines = self._lines, ["@jit", f"def {name}({ARGUMENTS}, {parameters}):"]
        yield
        self._functions, self._lines = [*self._functions, *self._lines, ""], body

    def let(self, expression: str) -> str:
        """A new variable."""
        self._serial += 1
        self.write(f"v{self._serial} = {expression}")
        return f"v{self._serial}"

    def pointer(self, view: View) -> str:
        key = view.buffer, view.offset, view.dtype
        if key not in self._pointers:
            self._pointers[key] = self._argument(view)
        return self._pointers[key]

    def number(self, value: int) -> str:
        """A size that is passed at launch, so that one compiled kernel serves every batch size."""
        return self._argument(value)

    def loaded(self, expression: str, view: View) -> str:
        """Elements from `view`, in their working type."""
        if view.scale is None:
            return widened(expression, view.dtype)
        bits = self.number(int(np.float32(view.scale).view(np.int32)))
        return f"({self.as_float(expression, view.dtype)} * tl.cast({bits}, tl.int32).to(tl.float32, bitcast=True))"

    def as_float(self, expression: str, dtype: np.dtype) -> str:
        is_quick = dtype == np.int8 and not self.target.is_interpreted
        return f"from_int8({expression})" if is_quick else f"{expression}.to(tl.float32)"

    def program_id(self) -> str:
        return "tl.program_id(0).to(tl.int64)" if self.is_wide else "tl.program_id(0)"

    def run_of(self, index: str, length: int, lanes: str = "") -> str:
        """The `length` numbers in run number `index`. Shown that they are not negative, the compiler divides faster."""
        index = f"({index})" if self.is_wide else f"(({index}) & {2**31 // length - 1})"
        return f"({index} * {length} + {lanes or f'tl.arange(0, {length})'})"

    def wait_for_operands(self) -> None:
        """Before this, only constants may be touched."""
        if self.target.overlaps:
            self.write("cuda.gdc_wait()")

    def let_next_start(self) -> None:
        if self.target.overlaps:
            self.write("cuda.gdc_launch_dependents()")

    def launch(
        self, name: str, grid: tuple[int, int], warps: int, stages: int = 1, teams: Teams | None = None
    ) -> Launch:
        parameters = ", ".join(f"arg{index}" for index in range(len(self._arguments)))
        lines = [*self._functions, "@jit", f"def {name}_kernel({ARGUMENTS}):", *self._lines, ""]
        body = "\n".join(lines).replace(ARGUMENTS, parameters)
        functions = _FUNCTIONS if self.target.is_interpreted else _FUNCTIONS | _INSTRUCTIONS
        helpers = (f"@jit\ndef {f}:\n    return {text}\n\n" for f, text in functions.items() if f.split("(")[0] in body)
        types = tuple(map(self._parameter_type, self._arguments))
        aligned = tuple(isinstance(a, View) and a.offset * a.dtype.itemsize % 16 == 0 for a in self._arguments)
        source, capability = "".join(helpers) + body, self.target.capability
        kernel = Kernel(f"{name}_kernel", source, types, aligned, warps, stages, capability, self._contracts, teams)
        return Launch(kernel, grid, tuple(self._arguments), self._is_small)

    def _argument(self, value: View | int) -> str:
        self._arguments.append(value)
        return f"arg{len(self._arguments) - 1}"

    def _parameter_type(self, argument: View | int) -> str:
        if isinstance(argument, int):
            return "i64" if self.is_wide else "i32"
        return pointer_type(argument.dtype)
