"""Random numbers. They are drawn on the host, since ONNX Runtime's generators start from neighbouring seeds."""

import numpy as np
from onnx_ir import Value

from graphkiln.errors import UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import assume_rank, dtype_of, shape_of
from graphkiln.ops.hosting import Dims, hosted, mapped, shape_in, stacked
from graphkiln.ops.operands import FLOAT, INT64, int64_vector, known_int, sizes_in
from graphkiln.ops.registry import Op, lowers

_PHILOX, _AUTOMATIC = 1, 3
_UINT64 = TfType("uint64")

# A `seed` makes TensorFlow repeat a sequence from one process to the next. Here each call gets fresh numbers.


@lowers("RandomStandardNormal", "RandomUniform", "TruncatedNormal")
def draw(op: Op, shape: Value, *, dtype: TfType, seed: int = 0, seed2: int = 0) -> Value:
    return hosted(op, op.node.op, [shape], dtype.numpy, sizes_in(shape), dtype_name=dtype.numpy.name)


@lowers("RandomUniformInt")
def draw_integers(
    op: Op, shape: Value, low: Value, high: Value, *, Tout: TfType, seed: int = 0, seed2: int = 0
) -> Value:
    return hosted(op, "RandomUniformInt", [shape, low, high], Tout.numpy, sizes_in(shape))


@lowers("RandomGamma")
def gamma(op: Op, shape: Value, alpha: Value, *, seed: int = 0, seed2: int = 0) -> Value:
    return hosted(op, "RandomGamma", [shape, alpha], dtype_of(alpha), _for_each(shape, alpha))


@lowers("RandomPoissonV2")
def poisson(op: Op, shape: Value, rate: Value, *, dtype: TfType = INT64, seed: int = 0, seed2: int = 0) -> Value:
    return hosted(op, "RandomPoisson", [shape, rate], dtype.numpy, _for_each(shape, rate))


def _for_each(shape: Value, parameters: Value) -> Dims:
    sizes = sizes_in(shape)
    return None if sizes is None else stacked(sizes, shape_of(parameters))


@lowers("RandomShuffle")
def shuffle(op: Op, x: Value, *, seed: int = 0, seed2: int = 0) -> Value:
    return mapped(op, "RandomShuffle", [x], dtype_of(x))


@lowers("Multinomial")
def multinomial(
    op: Op, logits: Value, count: Value, *, output_dtype: TfType = INT64, seed: int = 0, seed2: int = 0
) -> Value:
    shape = stacked(assume_rank(logits, 2)[:1], shape_in(int64_vector(op, count)))
    return hosted(op, "Multinomial", [logits, count], output_dtype.numpy, shape)


# The stateless ops give TensorFlow's very numbers, which on a CPU come from Philox.


@lowers("StatelessRandomGetKeyCounter")
def key_and_counter(op: Op, seed: Value) -> list[Value]:
    return list(op.host("PhiloxKeyAndCounter", [seed], [(_UINT64.numpy, (1,)), (_UINT64.numpy, (2,))]))


@lowers("StatelessRandomGetAlg")
def algorithm(op: Op) -> Value:
    return op.constant(_PHILOX, np.int32)


@lowers("StatelessRandomGetKeyCounterAlg")
def key_counter_and_algorithm(op: Op, seed: Value) -> list[Value]:
    return [*key_and_counter(op, seed), algorithm(op)]


@lowers(*(f"StatelessRandom{kind}V2" for kind in ("Normal", "Uniform", "UniformInt")))
def from_key(
    op: Op, shape: Value, key: Value, counter: Value, alg: Value, *bounds: Value, dtype: TfType = FLOAT
) -> Value:
    if known_int(alg, "algorithm") not in (_PHILOX, _AUTOMATIC):
        raise UnsupportedError("only the Philox algorithm is supported")
    name = "PhiloxNormal" if "Normal" in op.node.op else "PhiloxIntegers" if "Int" in op.node.op else "PhiloxUniform"
    return hosted(op, name, [shape, key, counter, *bounds], dtype.numpy, sizes_in(shape), dtype_name=dtype.numpy.name)


@lowers("StatelessRandomUniformFullIntV2")
def bits_from_key(op: Op, shape: Value, key: Value, counter: Value, alg: Value, *, dtype: TfType = _UINT64) -> Value:
    return from_key(op, shape, key, counter, alg, dtype=dtype)


@lowers(*(f"StatelessRandom{kind}" for kind in ("Normal", "Uniform", "UniformInt")))
def from_seed(op: Op, shape: Value, seed: Value, *bounds: Value, dtype: TfType = FLOAT) -> Value:
    return from_key(op, shape, *key_counter_and_algorithm(op, seed), *bounds, dtype=dtype)


@lowers("StatelessRandomUniformFullInt")
def bits_from_seed(op: Op, shape: Value, seed: Value, *, dtype: TfType = _UINT64) -> Value:
    return from_seed(op, shape, seed, dtype=dtype)
