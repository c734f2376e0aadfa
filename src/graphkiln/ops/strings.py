"""String ops, regular expressions, hashes and Unicode."""

import codecs
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import constant_of, dtype_of, fresh_name, shape_of
from graphkiln.ops.hosting import INDEX, Dims, hosted, inner, mapped, size_at, sparse_types, stacked, text
from graphkiln.ops.operands import FLOAT, INT32, INT64, broadcast_shape
from graphkiln.ops.registry import Op, lowers
from graphkiln.signature import STRING

Unit = Literal["BYTE", "UTF8_CHAR"]
Errors = Literal["strict", "replace", "ignore"]
Encoding = Literal["UTF-8", "UTF-16-BE", "UTF-32-BE"]

_WIDEST = 10**6
_REPLACEMENT = 0xFFFD
# Those that Python reads just as ICU does.
_ENCODINGS = ("ascii", "iso8859-1", "utf-8", "utf-16-be", "utf-16-le", "utf-32-be", "utf-32-le")


@lowers("AsString")
def as_string(
    op: Op,
    x: Value,
    *,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: Literal["", " ", "+", "-", "0", "#"] = "",
) -> Value:
    if max(width, precision) > _WIDEST:
        raise ModelError(f"its width and precision may be {_WIDEST:,} at most")
    kind = dtype_of(x).kind
    if kind == "O" and width <= 0:
        return x
    letter = "b" if kind == "O" else "d" if kind in "iub" else "g" if shortest else "e" if scientific else "f"
    flag = "" if kind == "u" and fill in "+ " else fill  # unsigned numbers take no sign
    form = f"%{flag}{width if width > 0 else ''}{f'.{precision}' if precision >= 0 else ''}{letter}"
    return mapped(op, "AsString", [x], form=form)


@lowers("StringFormat")
def format_tensors(op: Op, *tensors: Value, template: str = "%s", placeholder: str = "%s", summarize: int = 3) -> Value:
    if not placeholder or template.count(placeholder) != len(tensors):
        raise ModelError(f"its template has no place for each of its {len(tensors)} tensors")
    if any(dtype_of(each).kind == "c" for each in tensors):
        raise UnsupportedError("complex numbers are not supported")
    return hosted(op, "StringFormat", [text(op, template.split(placeholder)), *tensors], STRING, (), most=summarize)


@lowers("StringToNumber")
def to_number(op: Op, x: Value, *, out_type: TfType = FLOAT) -> Value:
    return mapped(op, "StringToNumber", [x], out_type.numpy, dtype=out_type.numpy.name)


def _broadcast_shape(values: Sequence[Value]) -> Dims:
    shapes: list[Any] = list(map(shape_of, values))
    return functools.reduce(broadcast_shape, shapes)


@lowers("StringJoin")
def join(op: Op, *parts: Value, separator: str = "") -> Value:
    return hosted(op, "StringJoin", [text(op, separator), *parts], STRING, _broadcast_shape(parts))


@lowers("ReduceJoin")
def reduce_join(op: Op, x: Value, axes: Value, *, keep_dims: bool = False, separator: str = "") -> Value:
    sizes, known, shape = shape_of(x), constant_of(axes), None
    if sizes is not None and known is not None:
        joined = {axis % max(len(sizes), 1) for axis in known.flat}
        shape = tuple(1 if at in joined else size for at, size in enumerate(sizes) if keep_dims or at not in joined)
    return hosted(op, "ReduceJoin", [x, axes, text(op, separator)], STRING, shape, keep_dims=keep_dims)


@lowers("UnsortedSegmentJoin")
def segment_join(
    op: Op, x: Value, ids: Value, count: Value, *, separator: str = "", Tnumsegments: TfType = INT32
) -> Value:
    rows = shape_of(ids)
    shape = None if rows is None else stacked([None], inner(x, len(rows)))
    return hosted(op, "SegmentJoin", [x, ids, count, text(op, separator)], STRING, shape)


@lowers("StringSplit")
def split_at_any(op: Op, x: Value, delimiters: Value, *, skip_empty: bool = True) -> Sequence[Value]:
    return op.host("SplitAtAny", [x, delimiters], sparse_types(STRING, 2), skip_empty=skip_empty)


@lowers("StringSplitV2")
def split_at(op: Op, x: Value, separator: Value, *, maxsplit: int = -1) -> Sequence[Value]:
    return op.host("SplitAt", [x, separator], sparse_types(STRING, 2), most=maxsplit)


@lowers("StringStrip")
def strip(op: Op, x: Value) -> Value:
    return mapped(op, "StringStrip", [x])


@lowers("StringLower", "StringUpper")
def change_case(op: Op, x: Value, *, encoding: Literal["", "utf-8"] = "") -> Value:
    return mapped(op, "StringCase", [x], upper=op.node.op == "StringUpper", unicode=bool(encoding))


@lowers("StringLength")
def length(op: Op, x: Value, *, unit: Unit = "BYTE") -> Value:
    return mapped(op, "StringLength", [x], np.int32, characters=unit != "BYTE")


@lowers("Substr")
def substring(op: Op, x: Value, start: Value, count: Value, *, unit: Unit = "BYTE") -> Value:
    return hosted(op, "Substring", [x, start, count], STRING, _broadcast_shape([x, start]), characters=unit != "BYTE")


@lowers("StringNGrams")
def ngrams(
    op: Op,
    tokens: Value,
    splits: Value,
    *,
    separator: str,
    ngram_widths: tuple[int, ...],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
    Tsplits: TfType = INT64,
) -> Sequence[Value]:
    if not all(0 < width <= _WIDEST for width in ngram_widths) or pad_width > _WIDEST:
        raise ModelError(f"its widths must be from 1 to {_WIDEST:,}")
    inputs = [tokens, splits, text(op, [separator, left_pad, right_pad]), *map(op.constant, ngram_widths)]
    types = [(STRING, (None,)), (dtype_of(splits), (size_at(splits),))]
    return op.host("NGrams", inputs, types, pad_width=pad_width, keep_short=preserve_short_sequences)


@lowers("RegexFullMatch")
def full_match(op: Op, x: Value, pattern: Value) -> Value:
    return mapped(op, "RegexFullMatch", [x, pattern], bool)


@lowers("StaticRegexFullMatch")
def static_full_match(op: Op, x: Value, *, pattern: str) -> Value:
    return full_match(op, x, text(op, pattern))


@lowers("RegexReplace")
def replace(op: Op, x: Value, pattern: Value, rewrite: Value, *, replace_global: bool = True) -> Value:
    return mapped(op, "RegexReplace", [x, pattern, rewrite], everywhere=replace_global)


@lowers("StaticRegexReplace")
def static_replace(op: Op, x: Value, *, pattern: str, rewrite: str, replace_global: bool = True) -> Value:
    return replace(op, x, text(op, pattern), text(op, rewrite), replace_global=replace_global)


def _hash_bucket(op: Op, inputs: Sequence[Value], method: str, buckets: int) -> Value:
    if buckets < 1:
        raise ModelError("it needs at least one bucket")
    return mapped(op, "HashBucket", inputs, INDEX, method=method, buckets=buckets)


@lowers("StringToHashBucket", "StringToHashBucketFast")
def hash_bucket(op: Op, x: Value, *, num_buckets: int) -> Value:
    return _hash_bucket(op, [x], "farm" if op.node.op.endswith("Fast") else "murmur", num_buckets)


@lowers("StringToHashBucketStrong")
def keyed_hash_bucket(op: Op, x: Value, *, num_buckets: int, key: tuple[int, ...]) -> Value:
    return _hash_bucket(op, [x, op.constant(key, np.int64)], "sip", num_buckets)


@lowers("Fingerprint")
def fingerprint(op: Op, x: Value, method: Value) -> Value:
    return hosted(op, "Fingerprint", [x, method], np.uint8, (size_at(x), 8))


def _reading(encoding: str, errors: str, replacement: int, controls: bool) -> dict[str, Any]:
    try:
        source = codecs.lookup(encoding.replace("UTF-16-", "UTF-16").replace("UTF-32-", "UTF-32")).name
    except (LookupError, ValueError):
        source = ""
    if source not in _ENCODINGS:
        raise UnsupportedError(f"the encoding {encoding!r} is not supported")
    return {"source": source, "errors": errors, "replacement": replacement, "controls": controls}


@lowers("UnicodeDecode", "UnicodeDecodeWithOffsets")
def unicode_decode(
    op: Op,
    x: Value,
    *,
    input_encoding: str,
    errors: Errors = "replace",
    replacement_char: int = _REPLACEMENT,
    replace_control_characters: bool = False,
    Tsplits: TfType = INT64,
) -> Sequence[Value]:
    count = fresh_name("n")
    types = [(Tsplits.numpy, (None,)), (np.dtype(np.int32), (count,)), (INDEX, (count,))]
    options = _reading(input_encoding, errors, replacement_char, replace_control_characters)
    return op.host("UnicodeDecode", [x], types, **options)[: 2 if op.node.op == "UnicodeDecode" else 3]


@lowers("UnicodeTranscode")
def unicode_transcode(
    op: Op,
    x: Value,
    *,
    input_encoding: str,
    output_encoding: Encoding,
    errors: Errors = "replace",
    replacement_char: int = _REPLACEMENT,
    replace_control_characters: bool = False,
) -> Value:
    options = _reading(input_encoding, errors, replacement_char, replace_control_characters)
    return mapped(op, "UnicodeTranscode", [x], target=output_encoding, **options)


@lowers("UnicodeEncode")
def unicode_encode(
    op: Op,
    codes: Value,
    splits: Value,
    *,
    output_encoding: Encoding,
    errors: Errors = "replace",
    replacement_char: int = _REPLACEMENT,
    Tsplits: TfType = INT64,
) -> Value:
    options = {"target": output_encoding, "errors": errors, "replacement": replacement_char}
    return hosted(op, "UnicodeEncode", [codes, splits], STRING, (None,), **options)
