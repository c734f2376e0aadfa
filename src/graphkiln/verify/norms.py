"""Findings about batch norm, whose moving statistics record what the network saw in training."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from graphkiln.errors import counted
from graphkiln.ir.values import operands, origin
from graphkiln.samples import Arrays
from graphkiln.tfgraph import InferenceGraph, Node
from graphkiln.tfgraph.lookup import Lookup
from graphkiln.tfgraph.moving_statistics import BATCH_NORM_OPS
from graphkiln.verify.findings import Finding
from graphkiln.verify.subject import Subject, answered
from graphkiln.verify.training import EXPORT_FOR_INFERENCE

RESTORE_STATISTICS = (
    "Run the update ops in training, and save the moving statistics with the weights; or estimate them again on "
    "training data."
)
MISFIT = 25
"""Activations this many times larger or smaller than in training do not fit. White noise is off by less."""

_VANISHING = 1e-6


@dataclass(frozen=True)
class Norm:
    name: str
    operand: Value
    mean: np.ndarray
    variance: np.ndarray
    epsilon: float
    axis: int = -1

    def ratios(self, x: np.ndarray) -> tuple[float, float]:
        """For the median channel, as multiples of the moving deviation: the distance from the mean, and the spread."""
        rows = np.moveaxis(x, self.axis, -1).reshape(-1, self.mean.size)
        rows = rows[:: len(rows) // 4096 | 1].astype(np.float64)
        expected = self.variance + self.epsilon
        moments = np.mean((rows - self.mean) ** 2, 0), rows.var(0) if len(rows) >= 64 else self.variance
        distance, spread = (float(np.sqrt(np.median((each + self.epsilon) / expected))) for each in moments)
        return distance, spread


class Norms:
    """Those that run on every call."""

    def __init__(self, source: InferenceGraph, subject: Subject) -> None:
        self._subject, self._operands = subject, dict[str, Value]()
        for node in subject.graph:
            for value in filter(subject.data.__contains__, operands(node)):
                self._operands.setdefault(origin(node), value)
        self._lookup = Lookup(source)
        self._readers = defaultdict(list)
        for each in source.nodes:
            for ref in each.inputs:
                self._readers[ref.node].append(each)
        fused = [each for each in source.nodes if each.op in BATCH_NORM_OPS and each.name in self._operands]
        self._in_training = [each for each in fused if each.attrs.get("is_training", True) and self._is_learnt(each)]
        self.all = [norm for each in source.nodes for norm in self._read(each)]

    def findings(self, calls: Sequence[Arrays]) -> list[Finding]:
        """Those that show in the graph itself."""
        found = []
        if self._in_training:
            evidence = (
                f"Batch norm is in training mode in {counted(self._in_training, 'place')}. It uses each batch's own "
                "statistics, so an answer depends on the other rows."
            )
            found.append(Finding("training-batch-norm", self._in_training[0].name, evidence, EXPORT_FOR_INFERENCE))
        faults = {
            "are still their initial 0 and 1": [n for n in self.all if (n.variance == 1).all() and not n.mean.any()],
            "have a negative variance": [n for n in self.all if (n.variance + n.epsilon < 0).any()],
            "have a variance near zero in every channel": self._vanishing(calls),
        }
        for fault, norms in faults.items():
            if norms:
                evidence = f"In {len(norms)} of {counted(self.all, 'batch norm')}, the moving statistics {fault}."
                found.append(Finding("moving-statistics", norms[0].name, evidence, RESTORE_STATISTICS))
        return found

    def _vanishing(self, calls: Sequence[Arrays]) -> list[Norm]:
        """Not in a branch that training has shut off, whose values really do not vary."""
        norms = [norm for norm in self.all if 0 <= norm.variance.max() < _VANISHING]
        if not norms or not calls:
            return norms if len(norms) == len(self.all) else []
        return [norm for norm, ratios in zip(norms, self.measure(norms)(calls[:3]), strict=True) if ratios[0] > 2]

    def measure(self, norms: Sequence[Norm]) -> Callable[[Sequence[Arrays]], np.ndarray]:
        """What gives the two ratios of each norm, for the median call."""
        tap = self._subject.tap([norm.operand for norm in norms])

        def ratios(calls: Sequence[Arrays]) -> np.ndarray:
            found = [
                [norm.ratios(tensors[norm.operand]) for norm in norms]
                for _, tensors in answered(tap, calls)
                if all(array.size for array in tensors.values())
            ]
            return np.median(found, 0) if found else np.ones((len(norms), 2))

        return ratios

    def _read(self, node: Node) -> Iterator[Norm]:
        if node.op in BATCH_NORM_OPS and node.name in self._operands and not node.attrs.get("is_training", True):
            mean, variance = self._lookup.floats(node.inputs[3]), self._lookup.floats(node.inputs[4])
            axis = -1 if node.attrs.get("data_format", "NHWC").endswith("C") else 1
            if mean is not None and variance is not None:
                yield Norm(node.name, self._operands[node.name], mean, variance, node.attrs.get("epsilon", 1e-4), axis)
        elif node.op == "Rsqrt" and (total := self._lookup.behind(node.inputs[0])) and total.op in ("Add", "AddV2"):
            yield from self._spelled_out(node, *map(self._lookup.floats, total.inputs))

    def _spelled_out(self, factor: Node, variance: np.ndarray | None, epsilon: np.ndarray | None) -> Iterator[Norm]:
        """`x * factor + (offset - mean * factor)`, where the factor is `rsqrt(variance + epsilon) * scale`."""
        if len(self._readers[factor.name]) == 1:
            [factor] = self._readers[factor.name]
        products = [each for each in self._readers[factor.name] if each.op == "Mul"]
        means = [mean for each in products if (mean := self._lookup.floats(each.inputs[0])) is not None]
        scaled = [each.name for each in products if each.name in self._operands]
        if variance is None or epsilon is None or epsilon.size != 1 or len(means) != 1 or len(scaled) != 1:
            return
        if variance.ndim == 1 and variance.size > 1 and means[0].shape == variance.shape:
            yield Norm(scaled[0], self._operands[scaled[0]], means[0], variance, epsilon.item())

    def _is_learnt(self, norm: Node) -> bool:
        """Keras writes layer norm as a batch norm in training mode, with a scale of 1 and an offset of 0."""
        weights = (self._lookup.floats(norm.inputs[1]), 1), (self._lookup.floats(norm.inputs[2]), 0)
        return any(array is not None and (array != neutral).any() for array, neutral in weights)
