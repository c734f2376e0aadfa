"""Cross-entropy, which scoring models keep at inference, and decoding of CTC outputs and beams."""

from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir.inference import TypeAndShape
from graphkiln.ir.values import assume_rank, dtype_of
from graphkiln.ops.hosting import INDEX, mapped
from graphkiln.ops.operands import positions, size_along, unwrapped
from graphkiln.ops.registry import Op, lowers

_SPARSE_LABELS: list[TypeAndShape] = [(INDEX, (None, 2)), (INDEX, (None,)), (INDEX, (2,))]


@lowers("SoftmaxCrossEntropyWithLogits")
def cross_entropy(op: Op, logits: Value, labels: Value) -> tuple[Value, Value]:
    """Gives the loss and its gradient."""
    logits = op.Expand(logits, op.Shape(labels))
    loss = op.Neg(op.ReduceSum(op.Mul(labels, op.LogSoftmax(logits, axis=-1)), [-1], keepdims=0))
    return loss, op.Sub(op.Softmax(logits, axis=-1), labels)


@lowers("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(op: Op, logits: Value, labels: Value) -> tuple[Value, Value]:
    assume_rank(logits, 2), assume_rank(labels, 1)
    labels = op.Unsqueeze(unwrapped(op, labels), [1])
    loss = op.Neg(op.Squeeze(op.GatherElements(op.LogSoftmax(logits, axis=-1), labels, axis=1), [1]))
    chosen = op.cast(op.Equal(labels, positions(op, size_along(op, logits, 1))), dtype_of(logits))
    return loss, op.Sub(op.Softmax(logits, axis=-1), chosen)


@lowers("CTCGreedyDecoder")
def ctc_greedy(
    op: Op, logits: Value, lengths: Value, *, merge_repeated: bool = False, blank_index: int = -1
) -> list[Value]:
    types = [*_SPARSE_LABELS, (dtype_of(logits), (assume_rank(logits, 3)[1], 1))]
    return list(op.host("CTCGreedyDecoder", [logits, lengths], types, merge=int(merge_repeated), blank=blank_index))


@lowers("CTCBeamSearchDecoder")
def ctc_beam_search(
    op: Op, logits: Value, lengths: Value, *, beam_width: int, top_paths: int, merge_repeated: bool = True
) -> list[Value]:
    if not 1 <= top_paths <= beam_width:
        raise ModelError(f"a beam of width {beam_width} cannot give {top_paths} paths")
    types = [each for each in _SPARSE_LABELS for _ in range(top_paths)]
    types.append((dtype_of(logits), (assume_rank(logits, 3)[1], top_paths)))
    attrs = {"width": beam_width, "paths": top_paths, "merge": int(merge_repeated)}
    return list(op.host("CTCBeamSearchDecoder", [logits, lengths], types, **attrs))


@lowers("Addons>GatherTree", "GatherTree")
def follow_beams(op: Op, tokens: Value, parents: Value, lengths: Value, end_token: Value) -> Value:
    """The last step of the beam search decoders of `tf.contrib` and TensorFlow Addons."""
    return mapped(op, "GatherTree", [tokens, parents, lengths, end_token], dtype_of(tokens))
