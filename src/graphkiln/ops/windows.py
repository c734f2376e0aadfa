"""TensorFlow's padding rules for the sliding windows of convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir import Builder
from graphkiln.ir.values import dims_of
from graphkiln.ops.operands import Layout

Padding = Literal["SAME", "VALID", "EXPLICIT"]


@dataclass(frozen=True)
class Window:
    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.sizes, self.dilations, strict=True)]

    def attributes(self, x: Value, pads: Sequence[int] | None) -> dict[str, Any] | None:
        """ONNX's attributes for this window over `x`, with `pads`, or with SAME padding for None.

        None where they cannot say it, and `x` must go through `pad_same` instead.
        """
        attrs: dict[str, Any] = {"kernel_shape": self.sizes, "strides": self.strides}
        if max(self.dilations) > 1:
            attrs["dilations"] = self.dilations
        if (pads := pads or self._same_pads(x)) is not None:
            return attrs | {"pads": pads}
        # ONNX Runtime's automatic padding refuses dilations, and goes negative for a stride wider than the window.
        if max(self.dilations) == 1 and all(np.greater_equal(self.sizes, self.strides)):
            return attrs | {"auto_pad": "SAME_UPPER"}
        return None

    def unpadded(self, x: Value) -> dict[str, Any]:
        return self.attributes(x, [0] * 2 * len(self.sizes)) or {}

    def pad_same(self, op: Builder, x: Value, fill: Value | float = 0) -> Value:
        """`x` with SAME padding, worked out at run time."""
        total = self.same_totals(op, op.Shape(x, start=2))
        before = op.Div(total, 2)
        return op.Pad(x, op.Concat([0, 0], before, [0, 0], op.Sub(total, before), axis=0), fill)

    def same_totals(self, op: Builder, sizes: Value) -> Value:
        """What SAME padding adds to each of these `sizes`."""
        covered = op.Add(op.Mod(op.Sub(sizes, 1), list(self.strides)), 1)
        return op.Max(op.Sub(self.spans, covered), 0)

    def _same_pads(self, x: Value) -> list[int] | None:
        totals = []
        for size, span, stride in zip(dims_of(x)[2:], self.spans, self.strides, strict=True):
            if not isinstance(size, int) and stride > 1 and span > 1:
                return None
            totals.append(max(span - ((size - 1) % stride + 1 if isinstance(size, int) else 1), 0))
        return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def stated_pads(padding: Padding, explicit: Sequence[int], layout: Layout) -> list[int] | None:
    """All the pads before, then all those after. None for SAME."""
    if padding != "EXPLICIT":
        return None if padding == "SAME" else [0] * 2 * (layout.rank - 2)
    if len(explicit) != 2 * layout.rank or min(explicit) < 0:
        raise ModelError(f"its explicit_paddings {list(explicit)} must be {2 * layout.rank} sizes")
    pairs = np.reshape(explicit, (-1, 2))[layout.order]
    if pairs[:2].any():
        raise UnsupportedError("padding of the batch or the channels is not supported")
    return pairs[2:].T.reshape(-1).tolist()
