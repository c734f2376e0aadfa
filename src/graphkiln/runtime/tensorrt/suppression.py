"""Choose the survivors of non-maximum suppression, in ops that TensorRT takes.

TensorRT's own layer looks at only the best 5,000 boxes, its sorts stop at 3,840, and TensorRT-RTX has no such layer.
So a loop takes each picture's best remaining box once for each place in the result.
"""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from graphkiln.ir import Builder
from graphkiln.ir.control import loop, loop_body

_GONE = np.float32(-np.inf)


def pick_in_a_loop(op: Builder, boxes: Value, scores: Value, limits: Sequence[Value], total: int) -> Value:
    most, overlap, least = limits
    scores = op.Where(op.Greater(scores, least), scores, _GONE)
    first, second = op.Slice(boxes, [0], [2], [3]), op.Slice(boxes, [2], [4], [3])
    boxes = op.Concat(op.Min(first, second), op.Max(first, second), axis=3)
    count, classes = op.Shape(scores, start=2), op.Unsqueeze(_places(op, scores, 1), [1])
    places = op.Add(op.Mul(classes, count), _places(op, scores, 2))
    listed = op.Reshape(boxes, [0, -1, 4])

    def step(op: Builder, current: Sequence[Value]) -> tuple[Value, list[Value], list[Value]]:
        done, live, taken, picks = current
        flat = op.Reshape(live, [0, -1])
        best = op.ArgMax(flat, axis=1)
        pick = op.Where(op.Greater(op.GatherElements(flat, best, axis=1), _GONE), best, -1)
        best = op.Unsqueeze(best, [2])
        row = op.Mul(op.Mod(best, op.Shape(listed, start=1, end=2)), np.ones(4, np.int64))
        chosen = op.Unsqueeze(op.GatherElements(listed, row, axis=1), [2])
        in_class = op.Equal(classes, op.Div(best, count))
        taken = op.Add(taken, op.cast(in_class, np.int64))
        is_out = op.Or(op.Greater(_overlaps(op, boxes, chosen), overlap), op.GreaterOrEqual(taken, most))
        live = op.Where(op.Or(op.And(in_class, is_out), op.Equal(places, best)), _GONE, live)
        picks = op.Where(op.Equal(done, np.arange(total, dtype=np.int64)), pick, picks)
        done = op.Add(done, 1)
        return op.Less(done, total), [done, live, taken, picks], []

    taken = op.Expand(np.int64(0), op.Concat(op.Shape(scores, end=2), [1], axis=0))
    picks = op.Expand(np.int64(-1), op.Concat(op.Shape(scores, end=1), [total], axis=0))
    return loop(op, op.constant(True), loop_body(op, [op.constant(0, np.int64), scores, taken, picks], step))[0][3]


def _overlaps(op: Builder, boxes: Value, chosen: Value) -> Value:
    """Intersection over union, which is 0 for a box with no area."""
    (low, high), (own_low, own_high) = (
        (op.Slice(each, [0], [2], [3]), op.Slice(each, [2], [4], [3])) for each in (boxes, chosen)
    )

    def area(start: Value, end: Value) -> Value:
        return op.ReduceProd(op.Relu(op.Sub(end, start)), [3], keepdims=0)

    shared = area(op.Max(low, own_low), op.Min(high, own_high))
    union = op.Sub(op.Add(area(low, high), area(own_low, own_high)), shared)
    return op.Where(op.Greater(shared, 0), op.Div(shared, union), 0)


def _places(op: Builder, x: Value, axis: int) -> Value:
    return op.Range(0, op.Gather(op.Shape(x), np.int64(axis)), 1)
