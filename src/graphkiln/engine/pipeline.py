"""From a path to an engine, through every stage."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypedDict, Unpack

from graphkiln.engine import file
from graphkiln.engine.collector import no_full_collections
from graphkiln.engine.engine import Engine
from graphkiln.engine.recipe import Recipe
from graphkiln.errors import InputError, ModelError, listing
from graphkiln.formats.locate import locate
from graphkiln.formats.source import Source, read_source
from graphkiln.ir import Model
from graphkiln.ir.builder import remove_unused
from graphkiln.ir.replay import cut
from graphkiln.ir.values import origin
from graphkiln.ops import lower
from graphkiln.precision import EIGHT_BIT, Scheme, check_precision
from graphkiln.rewrite import simplify
from graphkiln.runtime.rows import takes_any_batch
from graphkiln.signature import Shape, ShapeRange, Signature
from graphkiln.tfgraph import InferenceGraph, extract
from graphkiln.tfgraph.batch import fixed_batch, with_free_batch

Names = str | Sequence[str] | None

log = logging.getLogger(__name__)


class ModelOptions(TypedDict, total=False):
    """As `load` describes them."""

    inputs: Names
    outputs: Names
    signature: str | None
    tags: Names
    precision: str
    shapes: Mapping[str, ShapeRange | str] | None
    moving_averages: bool


@dataclass(frozen=True)
class Opened:
    path: Path
    recipe: Recipe
    """Of a built engine, or else of the model as it was lowered: not yet rewritten, and in FP32."""
    source: Source | None = None
    graph: InferenceGraph = field(default_factory=lambda: InferenceGraph([], {}, {}))


@no_full_collections()
def load(
    path: str | os.PathLike[str],
    *,
    inputs: Names = None,
    outputs: Names = None,
    signature: str | None = None,
    tags: Names = None,
    device: str = "auto",
    precision: str = "auto",
    shapes: Mapping[str, ShapeRange | str] | None = None,
    moving_averages: bool = False,
) -> Engine:
    """Open a TensorFlow model or a built engine. On a GPU, kernels for a new shape are compiled at its first call.

    Nothing is checked, verified or calibrated here: that is what `build` is for.
    `inputs` and `outputs` are keys of the signature or names of nodes; those not given are found. `shapes` has the
    range of each input that is in use, as in `{"image": "1..64x299x299x3"}`. A size with no range becomes fixed.
    `moving_averages` takes a checkpoint's averaged weights in place of those that were last trained.
    """
    opened = open_model(
        path,
        inputs=inputs,
        outputs=outputs,
        signature=signature,
        tags=tags,
        precision=precision,
        shapes=shapes,
        moving_averages=moving_averages,
    )
    recipe, is_built = opened.recipe, opened.source is None
    del opened  # so that each weight is freed as soon as a rewrite replaces it
    if is_built:
        return Engine(recipe, device)
    if precision in EIGHT_BIT:
        raise InputError(
            f"{precision} needs calibration, which is never done as a model loads. Make an engine with "
            f"`graphkiln build --precision {precision} --samples S`, and load that."
        )
    simplify(recipe.model.graph)
    model = replace(recipe.model, graph=Scheme(precision).applied(recipe.model.graph))
    return Engine(replace(recipe, model=model), device)


def open_model(path: str | os.PathLike[str], **options: Unpack[ModelOptions]) -> Opened:
    if unknown := options.keys() - ModelOptions.__optional_keys__:
        raise TypeError(f"Unknown keyword {listing(sorted(unknown))}.")
    check_precision(precision := options.get("precision", "auto"))
    inputs, outputs, tags = (
        listed(options.get("inputs")),
        listed(options.get("outputs")),
        listed(options.get("tags")),
    )
    signature, averages, shapes = options.get("signature"), options.get("moving_averages", False), options.get("shapes")
    path = locate(Path(path))
    ranges = {name: ShapeRange.parse(each) if isinstance(each, str) else each for name, each in (shapes or {}).items()}
    if file.is_engine(path):
        if signature is not None or tags is not None or averages:
            raise InputError(f"{path} is a built engine, so its signature, tags and weights are already chosen.")
        opened = Opened(path, _adapted(file.read(path), inputs, outputs, precision, ranges))
    else:
        source = read_source(path, tags)
        graph = extract(source, inputs=inputs, outputs=outputs, signature=signature, moving_averages=averages)
        model, changes = _lowered(source, graph, ranges)
        changes = changes + _about_noise(model) if source.kind == "checkpoint" else changes
        opened = Opened(path, Recipe(model, precision, source.kind, ranges, changes=changes), source, graph)
    for change in opened.recipe.changes:
        log.warning("%s", change)
    if opened.recipe.report and opened.recipe.report.forced:
        log.warning("%s was built with --force, past a finding or a failed verification.", path)
    return opened


def listed(names: Names) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def _lowered(source: Source, graph: InferenceGraph, ranges: Mapping[str, ShapeRange]) -> tuple[Model, list[str]]:
    """The model and its changes. A checkpoint's batch size was chosen for training, so it is freed if that is safe."""

    def lowered(graph: InferenceGraph) -> Model:
        stated = {name: end.spec.shape for name, end in graph.inputs.items() if end.spec}
        return lower(graph, {name: _shape_over(each, stated.get(name)) for name, each in ranges.items()})

    if source.kind != "checkpoint" or not (batch := fixed_batch(graph)):
        return lowered(graph), graph.changes
    with suppress(ModelError):
        model = lowered(with_free_batch(graph, batch))
        if takes_any_batch(model.graph, [spec.shape for spec in model.signature.inputs.values()]):
            return model, [*graph.changes, f"Freed the batch size, which was {batch}."]
    kept = f"Kept the batch size at {batch}, since it could not be shown that each row's answer is its own."
    return lowered(graph), [*graph.changes, kept]


def _about_noise(model: Model) -> list[str]:
    """Noise that serves only training cannot be told from the sampling of a generative model."""
    drawing = (node for node in model.graph.all_nodes() if node.op_type.startswith(("Random", "TruncatedNormal")))
    names = dict.fromkeys(map(origin, drawing))
    advice = "If they serve only training, export the model in inference mode."
    return [f"Left random ops that are not dropout: {listing(names, 2)}. {advice}"] if names else []


def _shape_over(bounds: ShapeRange, stated: Shape | None) -> Shape:
    """The batch stays free if the model leaves it so: a range says what to prepare, and is no limit."""
    shape = [low if low == high else None for low, high in zip(bounds.smallest, bounds.largest, strict=True)]
    if shape and (stated is None or stated[:1] == (None,)):
        shape[0] = None
    return tuple(shape)


def _adapted(
    recipe: Recipe, inputs: list[str] | None, outputs: list[str] | None, precision: str, ranges: dict[str, ShapeRange]
) -> Recipe:
    """A saved engine with the options that can still apply to it."""
    graph, signature = recipe.model.graph, recipe.model.signature
    if precision not in ("auto", recipe.precision):
        if {precision, recipe.precision} - {"auto", "fp32", "tf32"}:
            raise InputError(
                f"The engine was built in {recipe.precision}. For {precision}, build it again from its model."
            )
        recipe = replace(recipe, precision=precision)
    if inputs is not None and set(inputs) != set(signature.inputs):
        raise ModelError(
            f"The engine takes {listing(signature.inputs)}. For other inputs, build it again from its model."
        )
    if outputs and outputs != list(signature.outputs):
        if unknown := [name for name in outputs if name not in signature.outputs]:
            raise ModelError(f"The engine has no output {listing(unknown)}. It gives {listing(signature.outputs)}.")
        values = dict(zip(signature.outputs, graph.outputs, strict=True))
        kept = {name: signature.outputs[name] for name in outputs}
        graph = cut(graph, graph.inputs, [values[name] for name in kept])
        remove_unused(graph)
        recipe = replace(recipe, model=Model(graph, Signature(signature.inputs, kept)))
    return replace(recipe, ranges=ranges or recipe.ranges)
