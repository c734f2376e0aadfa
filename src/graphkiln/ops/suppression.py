"""Non-maximum suppression."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from graphkiln.ir.values import assume_rank, constant_of, dtype_of
from graphkiln.ops.extents import shaped, stated_sizes
from graphkiln.ops.operands import int64_vector, scalar, vector
from graphkiln.ops.registry import Op, lowers

_INDICES = np.dtype(np.int32), (None,)


@lowers("NonMaxSuppression")
def suppress_by_attribute(op: Op, boxes: Value, scores: Value, most: Value, *, iou_threshold: float = 0.5) -> Value:
    return suppress(op, boxes, scores, most, op.constant(iou_threshold, np.float32))


@lowers("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def suppress(
    op: Op, boxes: Value, scores: Value, most: Value, iou_threshold: Value, score_threshold: Value | None = None
) -> Value:
    assume_rank(boxes, 2), assume_rank(scores, 1)
    least = op.constant(np.finfo(np.float32).min) if score_threshold is None else score_threshold
    boxes, scores, *thresholds = (op.cast(each, np.float32) for each in (boxes, scores, iou_threshold, least))
    limits = [op.reshape(each, [1]) for each in (op.cast(most, np.int64), *thresholds)]
    kept = op.NonMaxSuppression(op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0, 1]), *limits)
    return op.cast(op.Gather(kept, np.int64(2), axis=1), np.int32)


@lowers("NonMaxSuppressionV4")
def suppress_and_count(
    op: Op, boxes: Value, scores: Value, most: Value, *thresholds: Value, pad_to_max_output_size: bool = False
) -> list[Value]:
    return _counted(op, [suppress(op, boxes, scores, most, *thresholds)], most if pad_to_max_output_size else None)


@lowers("NonMaxSuppressionV5")
def suppress_softly(
    op: Op,
    boxes: Value,
    scores: Value,
    most: Value,
    iou_threshold: Value,
    score_threshold: Value,
    sigma: Value,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Value]:
    if constant_of(sigma) == 0:
        kept = suppress(op, boxes, scores, most, iou_threshold, score_threshold)
        found: Sequence[Value] = [kept, op.Gather(scores, kept)]
    else:
        inputs = [op.cast(boxes, np.float32), scores, most, iou_threshold, score_threshold, sigma]
        found = op.host("SoftNonMaxSuppression", inputs, [_INDICES, (dtype_of(scores), (None,))])
    return _counted(op, found, most if pad_to_max_output_size else None)


@lowers("NonMaxSuppressionWithOverlaps")
def suppress_by_overlaps(op: Op, overlaps: Value, scores: Value, most: Value, limit: Value, least: Value) -> Value:
    return op.host("NonMaxSuppressionWithOverlaps", [overlaps, scores, most, limit, least], [_INDICES])[0]


def _counted(op: Op, lists: Sequence[Value], length: Value | None) -> list[Value]:
    """The `lists`, filled with zeros to `length` if there is one, and the number of their real entries."""
    count = op.Shape(lists[0])
    if length is not None:
        pads = vector(op, 0, op.Sub(int64_vector(op, length), count))
        lists = [shaped(op.Pad(each, pads), stated_sizes(length, 1)) for each in lists]
    return [*lists, op.cast(scalar(op, count), np.int32)]


@lowers("CombinedNonMaxSuppression")
def combined_suppression(
    op: Op,
    boxes: Value,
    scores: Value,
    per_class: Value,
    total: Value,
    iou_threshold: Value,
    score_threshold: Value,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> tuple[Value, ...]:
    assume_rank(boxes, 4)
    batch = assume_rank(scores, 3)[0]
    per_class, total = (scalar(op, op.cast(each, np.int64)) for each in (per_class, total))
    if pad_per_class:
        total = op.Min(total, op.Mul(per_class, op.Gather(op.Shape(scores), np.int64(2))))
    pictures, *found = _survivors(op, boxes, scores, per_class, iou_threshold, score_threshold)
    if clip_boxes:
        found[0] = op.Clip(found[0], 0, 1)

    # One list of every picture's survivors: picture by picture, and the best first.
    by_score = _sorting_order(op, found[1], largest=1)
    order = op.Gather(by_score, _sorting_order(op, op.Gather(pictures, by_score), largest=0))
    none = op.Expand(np.int64(0), op.Shape(scores, end=1))
    counts = op.ScatterElements(none, pictures, op.Expand(np.int64(1), op.Shape(pictures)), reduction="add")
    ranks = op.Range(0, total, 1)
    places = op.Add(op.Unsqueeze(op.CumSum(counts, np.int64(0), exclusive=1), [1]), ranks)
    places = op.Where(op.Less(ranks, op.Unsqueeze(counts, [1])), places, -1)

    shape = [batch, None if (known := constant_of(total)) is None else int(known)]
    results = []
    for values, row in zip(found, [(4,), (), ()], strict=True):
        with_blank = op.Concat(op.Gather(values, order), np.zeros((1, *row), np.float32), axis=0)
        results.append(shaped(op.Gather(with_blank, places), [*shape, *row]))
    return *results, shaped(op.cast(op.Min(counts, total), np.int32), [batch])


def _survivors(op: Op, boxes: Value, scores: Value, per_class: Value, *thresholds: Value) -> list[Value]:
    """The picture, box, score and class of everything that no better box of its class overlaps."""
    limits = [op.reshape(each, [1]) for each in (per_class, *thresholds)]
    scores = op.Transpose(scores, perm=[0, 2, 1])
    if assume_rank(boxes, 4)[2] == 1:
        boxes = op.Squeeze(boxes, [2])
        kept = op.NonMaxSuppression(boxes, scores, *limits)
        pictures, classes = (op.Gather(kept, np.int64(column), axis=1) for column in range(2))
    else:  # ONNX shares boxes among classes, so each class of each picture is a picture to it
        shape = op.Shape(scores)
        count, lists = op.Gather(shape, np.int64(1)), op.ReduceProd(op.Shape(scores, end=2))
        boxes = op.Expand(op.Transpose(boxes, perm=[0, 2, 1, 3]), op.Concat(shape, [4], axis=0))
        boxes = op.reshape(boxes, op.Concat(lists, op.Shape(scores, start=2), [4], axis=0))
        scores = op.reshape(scores, op.Concat(lists, [1], op.Shape(scores, start=2), axis=0))
        kept = op.NonMaxSuppression(boxes, scores, *limits)
        both = op.Gather(kept, np.int64(0), axis=1)
        pictures, classes = op.Div(both, count), op.Mod(both, count)
    corners = op.GatherND(boxes, op.Gather(kept, np.array([0, 2]), axis=1))
    return [pictures, corners, op.GatherND(scores, kept), op.cast(classes, np.float32)]


def _sorting_order(op: Op, keys: Value, largest: int) -> Value:
    """Equal keys keep their order."""
    return op.emit("TopK", [keys, op.Shape(keys)], {"largest": largest}, outputs=2)[1]
