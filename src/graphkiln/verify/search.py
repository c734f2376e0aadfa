"""Find which layers cannot take a precision. This runs on the CPU, whichever device the plan is for."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property

from onnx_ir import Graph

from graphkiln.errors import InputError
from graphkiln.ir import Builder, Model, groups
from graphkiln.ir.lineage import keeping_names, upstream, with_bodies
from graphkiln.ir.replay import copy_as_typed, replay
from graphkiln.ir.values import dtype_of, is_float, operands, origin, shape_of
from graphkiln.precision import EIGHT_BIT, Calibration, Scheme
from graphkiln.precision.histogram import CALIBRATORS
from graphkiln.precision.scheme import layer_precisions
from graphkiln.runtime.executor import Executor
from graphkiln.samples import Arrays
from graphkiln.verify.measures import Errors
from graphkiln.verify.progress import shown

log = logging.getLogger(__name__)


class Search:
    def __init__(self, model: Model, calls: Sequence[Arrays], calibration: Calibration | None = None) -> None:
        """`model` is rewritten and in FP32. Layers are ranked on `calls`, which are not those that judge the result."""
        self._model, self._calibration = model, calibration
        self._calls = [model.signature.arrange(call) for call in calls]

    def applied(self, scheme: Scheme) -> Model:
        return replace(self._model, graph=self._applied(scheme, self._model.graph))

    def with_best_calibrator(self, scheme: Scheme) -> Scheme:
        schemes = [replace(scheme, calibrator=name) for name in CALIBRATORS]
        return min(shown(schemes, "Comparing calibrators", len(schemes)), key=self._error) if self._calls else scheme

    def first_that_passes(self, scheme: Scheme, passes: Callable[[Scheme], bool]) -> Scheme | None:
        """`scheme` with its most sensitive layers moved up a precision. At least half stay, or it is not worth it."""
        if passes(scheme):
            return scheme
        layers = layers_in(self._applied(scheme, self._model.graph), scheme.precision)
        if len(layers) < 2:
            return None
        log.info("Looking for a mixed plan, which can take minutes. A named --precision needs no search.")
        alone = {name: _excepting(scheme, [other for other in layers if other != name]) for name in layers}
        errors = {name: self._error(alone[name]) for name in shown(layers, "Ranking layers", len(layers))}
        ranked = sorted(layers, key=lambda name: -errors[name])
        passes_but_for = cache(lambda count: passes(_excepting(scheme, ranked[:count])))
        most, count = len(ranked) // 2, 1
        if not passes_but_for(count) and not passes_but_for(most):  # then any between would pass only by luck
            return None
        while not passes_but_for(count):
            count = min(max(count + 1, count * 3 // 2), most)
        # The first plan that passes only just does, and tends to fail on other samples.
        safer = min(count * 3 // 2, most)
        count = safer if passes_but_for(safer) else count
        return _excepting(scheme, ranked[:count])

    def _applied(self, scheme: Scheme, graph: Graph) -> Graph:
        return scheme.applied(graph, self._calibration.by(scheme.calibrator) if self._calibration else None)

    def _error(self, scheme: Scheme) -> float:
        """At the last layers, before softmax, a top class or suppression hides it."""
        executor = Executor(self._applied(scheme, self._scores), None)
        errors = [Errors() for _ in self._scores.outputs]
        try:
            for call, answers in zip(self._calls, self._answers, strict=True):
                for each, got, want in zip(errors, executor(call), answers, strict=True):
                    if got.shape == want.shape:
                        each.add(got, want)
        except InputError:
            return float("inf")
        return sum(each.overall for each in errors)

    @cached_property
    def _scores(self) -> Graph:
        return up_to_last_layers(self._model.graph)

    @cached_property
    def _answers(self) -> list[list]:
        return list(map(Executor(self._scores, None), self._calls))


def up_to_last_layers(graph: Graph) -> Graph:
    heavy = [node for node in graph if any(each.op_type in groups.HEAVY for each in with_bodies(node))]
    inner = set(upstream(graph, (value for node in heavy for value in operands(node))))
    results = [value for node in heavy if node not in inner for value in filter(is_float, node.outputs)]
    op = Builder()
    copies = {value: op.input(dtype_of(value), shape_of(value)) for value in graph.inputs}
    replay(op, upstream(graph, results), copies, keeping_names(copy_as_typed))
    return op.finish(copies[value] for value in results)


def layers_in(graph: Graph, precision: str) -> list[str]:
    """Their TensorFlow nodes."""
    return list(dict.fromkeys(origin(node) for node, each in layer_precisions(graph).items() if each == precision))


def _excepting(scheme: Scheme, layers: Sequence[str]) -> Scheme:
    names = tuple(layers)
    return replace(scheme, raised=names) if scheme.precision in EIGHT_BIT else replace(scheme, wide=names)
