import ml_dtypes
import numpy as np
import pytest

from graphkiln import ModelError
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.tensors import decode_tensor

tf = pytest.importorskip("tensorflow")

TYPES = "float16 float32 float64 complex64 complex128 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool".split()


def decoded(proto):
    return decode_tensor(pb.TensorProto.FromString(proto.SerializeToString()))


@pytest.mark.parametrize("dtype", [*TYPES, ml_dtypes.bfloat16])
def test_every_type_in_every_spelling(dtype):
    values = np.array([[0, 1, -2], [100, -7, 3]]).astype(dtype)
    protos = [
        tf.make_tensor_proto(values),
        tf.make_tensor_proto(values[0, 2]),
        tf.make_tensor_proto(values[0, 2], shape=[2, 3]),
        tf.make_tensor_proto(values[0], shape=[2, 3]),
        tf.make_tensor_proto(values[:0]),
    ]
    for proto in protos:
        got, want = decoded(proto), tf.io.parse_tensor(proto.SerializeToString(), tf.as_dtype(dtype)).numpy()
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


def test_strings_keep_their_bytes():
    strings = [b"", b"a\0", b"\xff" * 200]
    packed = tf.io.serialize_tensor(strings).numpy()
    assert decoded(tf.make_tensor_proto(strings)).tolist() == strings
    assert decode_tensor(pb.TensorProto.FromString(packed)).tolist() == strings


def test_strings_as_constant_folding_packs_them():
    proto = pb.TensorProto(dtype="DT_STRING", tensor_shape={"dim": [{"size": 2}]}, tensor_content=b"\2\1abc")
    want = tf.io.parse_tensor(proto.SerializeToString(), tf.string).numpy().tolist()
    assert decode_tensor(proto).tolist() == want == [b"ab", b"c"]


@pytest.mark.parametrize(
    ("sizes", "fields", "cause"),
    [
        ([3], {"tensor_content": b"1234"}, "holds 4 bytes"),
        ([-1], {}, "impossible shape"),
        ([1] * 40, {}, "impossible shape"),
        ([2**30], {"float_val": [1]}, "over the limit of 2 GB"),
        ([2**28], {"float_val": [1, 2]}, "holds 2 values"),
    ],
)
def test_a_damaged_tensor_is_refused(sizes, fields, cause):
    with pytest.raises(ModelError, match=cause):
        decode_tensor(pb.TensorProto(dtype="DT_FLOAT", tensor_shape={"dim": [{"size": n} for n in sizes]}, **fields))
