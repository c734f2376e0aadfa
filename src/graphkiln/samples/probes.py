"""Inputs that are made up, for a model that comes with no samples."""

import base64
import io
import json
import math
import wave
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from graphkiln.errors import InputError
from graphkiln.formats.schemas import Schema
from graphkiln.ir import Model, groups
from graphkiln.ir.bodies import LOOP, bodies, carried_count
from graphkiln.ir.lineage import downstream, source_of, with_bodies
from graphkiln.ir.values import attributes, constant_of, made_by, operands
from graphkiln.samples.stream import Arrays
from graphkiln.signature import STRING, ShapeRange, TensorSpec

Shapes = dict[str, tuple[int, ...]]

_FREE_SIZES = (64, 224, 32, 28, 3, 1)
_STEPS = 100  # where the first dimension is time
_WORDS = b"the a good bad film not very and 1 2 3 is was it great poor".split()
_SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class Span:
    """The values that a probe has. Nothing says which a model was trained on, so several are tried."""

    low: float
    high: float
    ids: int
    """Integers are below this. 2 suits masks and ids alike."""

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}"


USUAL_SPANS = (Span(-1, 1, 2), Span(0, 1, 2), Span(0, 255, 100), Span(0, 0, 1))
RARE_SPANS = (Span(-1e4, 0, 10), Span(0, 1e4, 1000), Span(-1e9, 1e9, 10), Span(0, 1e9, 10), Span(0, 1e-3, 10))


def likely_shapes(model: Model, ranges: Mapping[str, ShapeRange]) -> Iterator[Shapes]:
    """Shapes to try, with a batch of one if that is free. A model often takes only some sizes, and does not say."""
    seen, width = [], _first_width(model)
    tries = [(1, size) for size in (*_FREE_SIZES, width)]
    if all(len(spec.shape or ()) < 3 for spec in model.signature.inputs.values()):
        tries.append((_STEPS, width))
    for number, (first, size) in enumerate(tries):
        for guess in ((first, size, size, None), (first, size), (), (first,)):
            shapes = {}
            for name, spec in model.signature.inputs.items():
                own_guess = (first,) * (len(guess) < 4) if spec.dtype == STRING else guess  # first as a scalar
                shape = own_guess if spec.shape is None else spec.shape
                if name in ranges:
                    shape = (ranges[name].smallest[0], *(ranges[name].smallest if number else ranges[name].largest)[1:])
                free = [size if shape[1:] == (None, 3) else first, *[size] * len(shape)]
                free[3:4] = [width if len(shape) == 4 else size]
                shapes[name] = tuple(stated or made for stated, made in zip(shape, free, strict=False))
            if shapes not in seen:
                seen.append(shapes)
                yield shapes


def _first_width(model: Model) -> int:
    """The channels or columns that the first layer takes."""
    for node in model.graph:
        if node.op_type in ("Conv", "MatMul") and (weights := constant_of(node.inputs[1])) is not None:
            return weights.shape[1] * attributes(node).get("group", 1) if node.op_type == "Conv" else len(weights)
    return 3


def probe(model: Model, shapes: Shapes, span: Span, seed: int) -> Arrays:
    random, arrays = np.random.default_rng(seed), {}
    for (name, spec), value in zip(model.signature.inputs.items(), model.graph.inputs, strict=True):
        shape = shapes[name]
        if spec.dtype == STRING:
            nodes = {each.producer() for each in downstream(model.graph, [value], through_shapes=True)}
            readers = [inner for node in filter(None, nodes) for inner in with_bodies(node)]
            drawn = np.array([_string(readers, random) for _ in range(math.prod(shape))], STRING).reshape(shape)
        elif spec.dtype == np.uint8:
            drawn = _field(shape, random) * (255 if span.high else 0)
        elif spec.dtype.kind in "biu" or _holds_ids(value):
            drawn = random.integers(
                0, 2 if spec.dtype.kind == "b" else (span.high and _vocabulary(value)) or span.ids, shape
            )
        else:
            drawn = span.low + (span.high - span.low) * _field(shape, random)
        with np.errstate(over="ignore"):
            arrays[name] = np.asarray(drawn).astype(spec.dtype)
    return arrays


def random_inputs(specs: Mapping[str, TensorSpec], ranges: Mapping[str, ShapeRange]) -> Arrays:
    """For timing: the largest shape of each range, or else a batch of one. Integers are 0 or 1."""
    random, arrays = np.random.default_rng(0), {}
    for name, spec in specs.items():
        if spec.dtype == STRING:
            raise InputError(f"Input {name!r} takes strings, which cannot be made up. Give --samples.")
        if name in ranges:
            shape = ranges[name].largest
        elif spec.shape is None or None in spec.shape[1:]:
            raise InputError(f"Input {name!r} is {spec}. Give its size with --shape, or give --samples.")
        else:
            shape = tuple(1 if size is None else size for size in spec.shape)
        drawn = random.integers(0, 2, shape) if spec.dtype.kind in "biu" else random.random(shape)
        arrays[name] = np.asarray(drawn, spec.dtype)
    return arrays


def may_never_end(model: Model) -> bool:
    """Whether only the data ends some loop, so that made-up data might keep it going for ever."""
    return any(
        _is_open_ended(node, downstream(model.graph, model.graph.inputs)) for node in model.graph if bodies(node)
    )


def _is_open_ended(node: Node, data: set[Value]) -> bool:
    for body in bodies(node).values():
        sources = {inner for outer, inner in zip(operands(node)[1:], body.inputs, strict=True) if outer in data}
        count = carried_count(node) if node.op_type == LOOP else 0
        carried = list(zip(body.inputs, body.outputs[1:], strict=False))[:count]
        within = downstream(body, sources)
        while later := {start for start, end in carried if end in within} - within:
            within = downstream(body, within | later)
        if node.op_type == LOOP and not _has_own_bound(source_of(body.outputs[0]), within):
            return True
        if any(_is_open_ended(inner, within) for inner in body):
            return True
    return False


def _has_own_bound(condition: Value, data: set[Value]) -> bool:
    if both := made_by(condition, "And"):
        return any(_has_own_bound(each, data) for each in operands(both))
    return condition not in data and constant_of(condition) is None


def _holds_ids(value: Value) -> bool:
    """Keras feeds an embedding with floats, and casts them."""
    casts = (use.node.outputs[0] for use in value.uses() if use.node.op_type == "Cast")
    return any(each.dtype is not None and each.dtype.is_integer() for each in casts)


def _vocabulary(value: Value) -> int:
    """The number of rows in the smallest table that `value` indexes, or 0."""
    sizes = []
    for node, index in value.uses():
        if node.op_type == "Gather" and index and (table := constant_of(node.inputs[0])) is not None:
            sizes.append(table.shape[attributes(node).get("axis", 0)])
        elif node.op_type in ("Cast", *groups.RESHAPES) and not index:
            sizes.append(_vocabulary(node.outputs[0]))
    return min(filter(None, sizes), default=0)


def _field(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """From 0 to 1. Over two or more long axes it has patches, since networks give one answer to any white noise."""
    if sum(size >= 8 for size in shape[-3:]) < 2 or len(shape) < 3:
        return np.asarray(random.random(shape))
    field = 0.1 * random.random(shape, np.float32)
    for patches, weight in ((3, 0.5), (11, 0.4)):
        counts = [size if size < 8 or not axis else min(size, patches) for axis, size in enumerate(shape)]
        places = (np.arange(size) * count // size for size, count in zip(shape, counts, strict=True))
        field += weight * random.random(counts, np.float32)[np.ix_(*places)]
    return field


def _string(readers: list[Node], random: np.random.Generator) -> bytes:
    """Of the form that the model decodes."""
    from PIL import Image

    kinds, stream = {node.op_type: node for node in readers}, io.BytesIO()
    if "ParseExample" in kinds:
        return _example(kinds.pop("ParseExample"), list(kinds.values()), random)
    if "DecodeImage" in kinds:
        Image.fromarray((_field((1, 256, 320, 3), random)[0] * 255).astype(np.uint8)).save(stream, "JPEG", quality=90)
    elif "DecodeWav" in kinds:
        pitch = np.repeat(random.uniform(0.02, 1, 8), _SAMPLE_RATE // 8)
        with wave.open(stream, "wb") as sound:
            sound.setparams((1, 2, _SAMPLE_RATE, 0, "NONE", ""))
            sound.writeframes((8000 * np.sin(pitch.cumsum()) + random.normal(0, 500, len(pitch))).astype("<i2").data)
    elif "StringToNumber" in kinds:
        return b"%d" % random.integers(10)
    content = stream.getvalue() or b" ".join(_WORDS[index] for index in random.integers(0, len(_WORDS), 5))
    return base64.urlsafe_b64encode(content) if "DecodeBase64" in kinds else content


def _example(parser: Node, readers: list[Node], random: np.random.Generator) -> bytes:
    example = Schema("example", package="tensorflow").Example()
    for wanted in json.loads(attributes(parser)["features"]):
        values = getattr(example.features.feature[wanted["key"]], wanted["kind"]).value
        for _ in range(math.prod(size or 1 for size in wanted.get("shape", ()))):
            number = random.random() if wanted["kind"] == "float_list" else int(random.integers(2))
            values.append(_string(readers, random) if wanted["kind"] == "bytes_list" else number)
    return example.SerializeToString(deterministic=True)
