"""tf.Example and tf.SequenceExample. Six ops differ only in how they list the features, so one host op serves all."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.inference import TypeAndShape
from graphkiln.ir.sizes import state_sizes
from graphkiln.ir.values import Dim, assume_rank, dtype_of, fresh_name, shape_of
from graphkiln.ops.hosting import INDEX, grouped, sparse_types
from graphkiln.ops.operands import INT64, known
from graphkiln.ops.registry import Op, lowers
from graphkiln.signature import Shape

Types = tuple[TfType, ...]
Shapes = tuple[Shape | None, ...]
Keys = tuple[str, ...]

_KINDS = {"string": "bytes_list", "float": "float_list", "int64": "int64_list"}


@dataclass(frozen=True)
class _Feature:
    key: str
    form: str
    element: TfType
    shape: Shape = ()
    steps: bool = False
    optional: bool = True
    splits: TfType = INT64

    def types(self, batch: tuple[Dim, ...] | None) -> list[TypeAndShape]:
        if self.form == "ragged":
            return [(self.element.numpy, (None,)), *[(self.splits.numpy, (None,))] * (1 + self.steps)]
        if self.form == "sparse":
            return sparse_types(self.element.numpy, None if batch is None else len(batch) + self.steps + 1)
        values = (self.element.numpy, None if batch is None else (*batch, *[None] * self.steps, *self.shape))
        return [values, (INDEX, batch)] if self.steps else [values]

    def setting(self) -> dict[str, object]:
        if self.element.name not in _KINDS:
            raise ModelError(f"a feature cannot have the type {self.element.name}")
        settings = {name: getattr(self, name) for name in ("key", "form", "shape", "steps", "optional")}
        return settings | {"kind": _KINDS[self.element.name]}


def _paired(*lists: Sequence) -> Iterator[tuple]:
    if len(set(map(len, lists))) > 1:
        raise ModelError("its features' keys, types and shapes do not match in number")
    return zip(*lists, strict=True)


def _sparse(keys: Sequence[str], types: Types, *, steps: bool = False) -> list[_Feature]:
    return [_Feature(key, "sparse", element, steps=steps) for key, element in _paired(keys, types)]


def _ragged(keys: Sequence[str], types: Types, splits: Types, *, steps: bool = False) -> list[_Feature]:
    described = _paired(keys, types, splits)
    return [_Feature(key, "ragged", element, steps=steps, splits=each) for key, element, each in described]


def _dense(
    keys: Sequence[str], types: Types, shapes: Shapes, *, optional: Collection[str] | None = None
) -> list[_Feature]:
    """Given which are `optional`, they are features with steps."""
    steps = optional is not None
    if any(shape is None or None in shape[0 if steps else 1 :] for shape in shapes):
        raise UnsupportedError("a dense feature may have no free size but its first")
    return [
        _Feature(key, "dense", element, shape, steps, optional is None or key in optional)
        for key, element, shape in _paired(keys, types, shapes)
    ]


def _keys(*operands: Value) -> list[str]:
    return [key.decode(errors="replace") for operand in operands for key in known(operand, "keys").flat]


def _parse(op: Op, serialized: Value, defaults: Sequence[Value], *groups: Sequence[_Feature]) -> list[Value]:
    """TensorFlow orders the outputs by group, then by part, such as indices or values, and then by feature."""
    features = [feature for group in groups for feature in group]
    dense = [feature.element.numpy for feature in features if feature.form == "dense" and not feature.steps]
    if dense != list(map(dtype_of, defaults)):
        raise ModelError("its defaults do not match its dense features")
    settings = json.dumps([feature.setting() for feature in features])
    types = [each for feature in features for each in feature.types(shape_of(serialized))]
    sequences = "Sequence" in op.node.op
    results = iter(op.host("ParseExample", [serialized, *defaults], types, features=settings, sequences=sequences))

    def outputs_of(feature: _Feature) -> list[Value]:
        outputs, batch = [next(results) for _ in feature.types(None)], shape_of(serialized)
        if feature.form == "sparse" and batch is not None:
            state_sizes(outputs[2], [*batch, *(fresh_name("n") for _ in range(feature.steps + 1))])
        return outputs

    def by_part(group: Sequence[_Feature]) -> Iterable[tuple[Value, ...]]:
        return zip(*map(outputs_of, group), strict=True)

    return [value for group in groups for part in by_part(group) for value in part]


@lowers("ParseExample")
def parse_example(
    op: Op,
    serialized: Value,
    names: Value,
    *rest: Value,
    Nsparse: int,
    Ndense: int,
    sparse_types: Types,
    Tdense: Types,
    dense_shapes: Shapes,
) -> list[Value]:
    assume_rank(serialized, 1)
    sparse, dense, defaults = grouped(rest, Nsparse, Ndense)
    return _parse(
        op, serialized, defaults, _sparse(_keys(*sparse), sparse_types), _dense(_keys(*dense), Tdense, dense_shapes)
    )


@lowers("ParseExampleV2")
def parse_example_v2(
    op: Op,
    serialized: Value,
    names: Value,
    sparse: Value,
    dense: Value,
    ragged: Value,
    *defaults: Value,
    Tdense: Types,
    num_sparse: int,
    sparse_types: Types,
    ragged_value_types: Types,
    ragged_split_types: Types,
    dense_shapes: Shapes,
) -> list[Value]:
    groups = _sparse(_keys(sparse), sparse_types), _dense(_keys(dense), Tdense, dense_shapes)
    return _parse(op, serialized, defaults, *groups, _ragged(_keys(ragged), ragged_value_types, ragged_split_types))


@lowers("ParseSingleExample")
def parse_single_example(
    op: Op,
    serialized: Value,
    *defaults: Value,
    num_sparse: int,
    sparse_keys: Keys,
    dense_keys: Keys,
    sparse_types: Types,
    Tdense: Types,
    dense_shapes: Shapes,
) -> list[Value]:
    assume_rank(serialized, 0)
    return _parse(
        op, serialized, defaults, _sparse(sparse_keys, sparse_types), _dense(dense_keys, Tdense, dense_shapes)
    )


@lowers("ParseSequenceExample", "ParseSequenceExampleV2", "ParseSingleSequenceExample")
def parse_sequence_example(
    op: Op,
    serialized: Value,
    *rest: Value,
    Ncontext_sparse: int = 0,
    Ncontext_dense: int = 0,
    Nfeature_list_sparse: int = 0,
    Nfeature_list_dense: int = 0,
    context_sparse_keys: Sequence[str] = (),
    context_sparse_types: Types = (),
    context_dense_keys: Sequence[str] = (),
    Tcontext_dense: Types = (),
    context_dense_shapes: Shapes = (),
    context_ragged_value_types: Types = (),
    context_ragged_split_types: Types = (),
    feature_list_sparse_keys: Sequence[str] = (),
    feature_list_sparse_types: Types = (),
    feature_list_dense_keys: Sequence[str] = (),
    feature_list_dense_types: Types = (),
    feature_list_dense_shapes: Shapes = (),
    feature_list_dense_missing_assumed_empty: Sequence[str] = (),
    feature_list_ragged_value_types: Types = (),
    feature_list_ragged_split_types: Types = (),
) -> list[Value]:
    keys = [context_sparse_keys, context_dense_keys, (), feature_list_sparse_keys, feature_list_dense_keys, ()]
    optional, defaults = feature_list_dense_missing_assumed_empty, rest[1:]
    if op.node.op == "ParseSequenceExampleV2":
        keys, defaults = [_keys(each) for each in rest[1:7]], rest[8:]
        optional = [key for key, flag in _paired(keys[4], known(rest[7], "flags").reshape(-1).tolist()) if flag]
    elif op.node.op == "ParseSingleSequenceExample":
        assume_rank(serialized, 0)
        counts = Ncontext_sparse, Ncontext_dense, 0, Nfeature_list_sparse, Nfeature_list_dense, 0
        *lists, defaults = grouped(rest[1:-1], *counts)  # type: ignore[assignment]
        keys, optional = [_keys(*each) for each in lists], _keys(rest[0])
    return _parse(
        op,
        serialized,
        defaults,
        _sparse(keys[0], context_sparse_types),
        _dense(keys[1], Tcontext_dense, context_dense_shapes),
        _ragged(keys[2], context_ragged_value_types, context_ragged_split_types),
        _sparse(keys[3], feature_list_sparse_types, steps=True),
        _dense(keys[4], feature_list_dense_types, feature_list_dense_shapes, optional=optional),
        _ragged(keys[5], feature_list_ragged_value_types, feature_list_ragged_split_types, steps=True),
    )
