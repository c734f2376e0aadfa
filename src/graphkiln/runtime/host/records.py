"""Bytes to tensors and back: base64, raw, compressed, CSV and serialised tensors."""

import base64
import binascii
import re
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from google.protobuf.message import DecodeError

from graphkiln.errors import InputError, ModelError
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.tensors import decode_tensor, encode_tensor
from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import MAX_ELEMENTS, check_size, each, items, quoted, scalar
from graphkiln.runtime.host.numbers import parser
from graphkiln.signature import type_name

_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_+/", b"+/!!")  # the last two are refused


@computes("EncodeBase64")
def encode_base64(x: np.ndarray, *, pad: int) -> np.ndarray:
    return each(lambda data: base64.urlsafe_b64encode(data).rstrip(b"" if pad else b"="), x)


@computes("DecodeBase64")
def decode_base64(x: np.ndarray) -> np.ndarray:
    def decode(text: bytes) -> bytes:
        padding = b"" if text.endswith(b"=") else b"=" * (-len(text) % 4)
        try:
            return binascii.a2b_base64(text.translate(_TO_STANDARD_ALPHABET) + padding, strict_mode=True)
        except binascii.Error:
            raise InputError(
                f"{quoted(text)} is not web-safe base64, which has - and _ for + and /, and no line breaks"
            ) from None

    return each(decode, x)


@computes("DecodeRaw")
def decode_raw(x: np.ndarray, fixed_length: np.ndarray | None = None, *, dtype: str, little_endian: int) -> np.ndarray:
    element, records = np.dtype(dtype), items(x)
    if fixed_length is None:
        length = len(records[0]) if records else 0
        if odd := {len(record) for record in records} - {length}:
            raise InputError(f"its strings must all have one length, but have {length} and {min(odd)} bytes")
    else:
        _, length = check_size([len(records), scalar(fixed_length, "fixed length")])
        records = [record[:length].ljust(length, b"\0") for record in records]
    if length % element.itemsize:
        raise InputError(f"{length} bytes are not a whole number of {dtype} values")
    values = np.frombuffer(b"".join(records), element).reshape(*x.shape, length // element.itemsize)
    return values if little_endian else values.byteswap()


@computes("Decompress")
def decompress(x: np.ndarray, *, gzip: int) -> np.ndarray:
    allowance = MAX_ELEMENTS

    def inflate(data: bytes) -> bytes:
        nonlocal allowance
        parts = []
        while data:  # a gzip file may have several members
            stream = zlib.decompressobj(zlib.MAX_WBITS + 16 * gzip)
            try:
                parts.append(stream.decompress(data, allowance + 1))
            except zlib.error as error:
                raise InputError(f"its compressed input is damaged ({error})") from None
            allowance -= len(parts[-1])
            if allowance < 0:
                raise InputError(f"its input unpacks to more than the limit of {MAX_ELEMENTS:,} bytes")
            if not stream.eof:
                raise InputError("its compressed input is truncated")
            data = stream.unused_data if gzip else b""
        return b"".join(parts)

    return each(inflate, x)


@computes("ParseTensor")
def parse_tensor(serialized: np.ndarray, *, dtype: str) -> np.ndarray:
    try:
        proto = pb.TensorProto.FromString(scalar(serialized, "input"))
        check_size(dim.size for dim in proto.tensor_shape.dim)
        tensor = decode_tensor(proto)
    except (DecodeError, ModelError) as error:
        raise InputError(f"its input is not a serialised tensor ({error})") from None
    if type_name(tensor.dtype) != dtype:
        raise InputError(f"its input holds a tensor of {type_name(tensor.dtype)}, and the model takes {dtype}")
    return tensor


@computes("SerializeTensor")
def serialize_tensor(x: np.ndarray) -> bytes:
    return encode_tensor(x).SerializeToString()


@computes("DecodeCsv")
def decode_csv(
    records: np.ndarray, marks: np.ndarray, columns: np.ndarray, *defaults: np.ndarray, quotes: int
) -> tuple[np.ndarray, ...]:
    """Takes the listed `columns`, or else all. A field whose default is empty is required."""
    (delimiter, missing), chosen = items(marks), items(columns)
    rows = [_chosen_fields(_fields(record, delimiter, quotes), chosen) for record in items(records)]
    for number, row in enumerate(rows):
        if len(row) != len(defaults):
            raise InputError(f"record {number} has {len(row)} fields, and the model takes {len(defaults)}")

    def column(index: int, default: np.ndarray) -> Iterator[object]:
        parse = parser(default.dtype)
        for number, row in enumerate(rows):
            try:
                if row[index] and row[index] != missing:
                    yield parse(row[index])
                elif default.size:
                    yield scalar(default, "default")
                else:
                    raise InputError("it is empty, and has no default")
            except InputError as error:
                raise InputError(f"field {index} of record {number} cannot be read: {error}") from None

    with np.errstate(over="ignore"):
        return tuple(np.fromiter(column(*pair), pair[1].dtype).reshape(records.shape) for pair in enumerate(defaults))


def _chosen_fields(fields: Sequence[bytes], chosen: Sequence[int]) -> Sequence[bytes]:
    return [fields[index] for index in chosen if index < len(fields)] if chosen else fields


def _fields(record: bytes, delimiter: bytes, quotes: int) -> list[bytes]:
    """The `csv` module takes text and not bytes, and lets stray quotes pass."""
    if b"\n" not in record and b"\r" not in record and not (quotes and b'"' in record):
        return record.split(delimiter) if record else []
    mark = re.escape(delimiter)
    bare = rb"([^\r\n%b%b]*+)" % (mark, b'"' if quotes else b"")
    field = re.compile(rb'[\r\n]*+(?:%b|"((?:[^"]|"")*+)")(%b|\Z)' % (bare, mark))
    fields, at = [], 0
    while match := field.match(record, at):
        fields.append(match[1] if match[2] is None else match[2].replace(b'""', b'"'))
        if not match[3]:
            return fields
        at = match.end()
    raise InputError(f"field {len(fields)} of {quoted(record)} has a stray quote or line break")
