"""Branches, loops, lists and checks, each in both of TensorFlow's forms."""

import numpy as np
import tensorflow as tf

from tests.ops.table import case, floats, ints
from tests.support.control import FORMS, in_form

raw = tf.raw_ops


def both(name, function, *arrays, **options):
    for form in FORMS:
        case(f"{name}-{form}", in_form(form, function), *arrays, **options)


def count_to(count, body, *initial, **options):
    """The last values of a loop whose `body` takes the round and the variables."""
    step = lambda i, *values: (i + 1, *tf.nest.flatten(body(i, *values)))  # noqa: E731
    return tf.while_loop(lambda i, *_: i < count, step, (0, *initial), **options)[1:]


def branches(x, flag):
    def inner(y):
        return tf.cond(tf.reduce_sum(y) > 0, lambda: (y * 2, tf.constant(1)), lambda: (y[:1], tf.constant(2)))

    results = []
    for predicate in (flag, ~flag):
        y, which = tf.cond(predicate, lambda: inner(x), lambda: inner(-x))
        results += [
            which,
            tf.cond(predicate, lambda y=y: y + 1, lambda y=y: y),
            tf.cond(predicate, lambda: x, lambda: x),
        ]
    return results


both("cond-nested", branches, floats(3, 2), True)
both("cond-constant", lambda x: tf.cond(tf.identity(False), lambda: x * 2, lambda: x + 1), floats(2, 2))
both(
    "cond-ranks-and-strings",
    lambda x, flag: tf.cond(flag, lambda: (x, tf.constant(b"\xff")), lambda: (x[0], tf.constant(b"no"))),
    floats(2, 2),
    True,
)
both(
    "case",
    lambda x, at: [tf.switch_case(at[i], [lambda k=k: x * k for k in (1.0, 2.0, 3.0)]) for i in range(5)],
    floats(2),
    np.int32([0, 1, 2, -1, 7]),
)


def truth_of_tensors(number, vector, text):
    yes, no = (tf.function(lambda k=k: tf.constant(k)).get_concrete_function() for k in (1, 0))
    predicates = (number, number * 0, vector, vector[:0], text[0], text[1])
    arms = {"input": [], "Tout": [tf.int32], "then_branch": yes, "else_branch": no}
    return [raw.If(cond=each, **arms) for each in predicates], raw.ToBool(input=vector)


case("if-truth", truth_of_tensors, np.float32(0.5), np.int32([0, 0]), np.array([b"", b"a"], object))


def switch_by_hand(x, flag):
    no, yes = raw.Switch(data=x, pred=flag)
    return raw.Merge(inputs=[yes * 2, no - 1])


case("switch-by-hand", lambda x, flag: [switch_by_hand(x, each) for each in (flag, ~flag)], floats(3), False)


def loop_with_cond(x, counts):
    def body(i, y):
        return tf.cond(tf.equal(i % 2, 0), lambda: y * 2 + x, lambda: y - tf.cast(i, tf.float32))

    return [count_to(counts[at], body, x) for at in range(3)]


both("loop-with-cond", loop_with_cond, floats(2, 3), np.int32([0, 1, 5]))


def nested_loops(x, count):
    def outer(i, y, kept):
        inner = lambda: count_to(i, lambda j, z: z + kept * tf.cast(j, tf.float32), y)[0]  # noqa: E731
        return tf.cond(i > 1, inner, lambda: y * 0.5), kept

    return count_to(count, outer, x, x * 3), count_to(tf.identity(0), lambda i, y: y + 1, x)


both("loop-nested", nested_loops, floats(4), np.int32(5))


def changing_shapes(x, counts):
    """The second variable takes on the first one's change a round late, and the third changes rank."""
    free = [tf.TensorShape(shape) for shape in ([], [None, None], [None, None], None)]
    body = lambda i, a, b, c: (tf.concat([a, b], 0), a, c[None])  # noqa: E731
    results = [count_to(counts[at], body, x, x, x, shape_invariants=tuple(free)) for at in range(2)]
    return results, [tf.shape(each) for each in tf.nest.flatten(results)]


both("loop-changing-shapes", changing_shapes, floats(1, 2), np.int32([0, 3]))


def maps(x, empty):
    rows = tf.map_fn(lambda pair: pair[0] * pair[1][0], (x, x + 1), fn_output_signature=tf.float32)
    squares = tf.map_fn(lambda row: tf.map_fn(tf.square, row), x)
    sums = tf.scan(tf.add, x), tf.scan(tf.add, x, x[0], reverse=True), tf.foldr(tf.subtract, x)
    return rows, squares, sums, tf.map_fn(tf.exp, empty)


both("map", maps, floats(4, 3), floats(0, 2), free=[[None, None], [None, 2]])
both(
    "map-strings",
    lambda x: tf.map_fn(lambda text: tf.strings.join([text, text]), x),
    np.array([b"a", b"", b"\xfe"], object),
)


def lists_in_loops(x, count):
    def array(**options):
        return tf.TensorArray(tf.float32, **{"size": 0, "dynamic_size": True, "clear_after_read": False} | options)

    def run(body, items):
        return tf.while_loop(lambda i, _: i < count, lambda i, items: (i + 1, body(i, items)), (0, items))[1]

    read_back = run(lambda i, items: items.write(i + 1, items.read(i) * 2), array().write(0, x[0]))
    filtered = run(
        lambda i, items: tf.cond(x[i, 0] > 0, lambda: items.write(items.size(), x[i]), lambda: items), array()
    )
    ragged = run(lambda i, items: items.write(i, x[:i]), array(infer_shape=False))
    gaps = run(lambda i, items: items.write(9 - 2 * i, x[i]), array(size=11, dynamic_size=False, element_shape=[3]))
    growing = run(lambda i, items: items.write(i, x[i]), array())
    seeded = run(lambda i, items: items.write(i + 1, x[i]), array().write(0, -x[0]))
    return [each.stack() for each in (read_back, filtered, gaps, growing, seeded)], ragged.concat(), growing.size()


both("loop-lists", lists_in_loops, np.float32([[1, 2, 3], [-4, 5, 6], [7, 8, 9], [1, 0, 1]]), np.int32(4))


def tensor_array(x, indices):
    def new(size=4, **options):
        return tf.TensorArray(x.dtype, size, clear_after_read=False, **options)

    placed = new(element_shape=[2]).scatter(indices, x)
    pieces = new(2, infer_shape=False).split(x, [1, 2])
    written = new(2).write(1, x[0]).write(0, x[1])
    with tf.control_dependencies([new().close()]):
        last = new(3).unstack(x).read(2)
    return (
        placed.stack(),
        placed.gather(indices[::-1]),
        placed.size(),
        pieces.read(1),
        pieces.concat(),
        written.stack(),
        last,
    )


both("tensor-array", tensor_array, ints(3, 2, dtype=np.int64) * 2**40, np.int32([3, 0, 1]))


def old_arrays(suffix):
    """Before V3, the first flow is a constant."""

    def function(x):
        def op(name, **arguments):
            return getattr(raw, f"TensorArray{name}{suffix}")(**arguments)

        tf.import_graph_def(tf.compat.v1.GraphDef(versions={"producer": 15}))  # the last version that has them all

        def new():
            return {"handle": op("", size=3, dtype=tf.float32), "flow_in": tf.constant(0.0)}

        source, doubled, pieces, indices = new(), new(), new(), tf.range(3)
        source["flow_in"] = op("Scatter", **source, indices=indices, value=x)
        pieces["flow_in"] = op("Split", **pieces, value=x, lengths=np.int64([2, 0, 1]))

        def body(i, flow):
            item = op("Read", **source, index=i, dtype=tf.float32) * 2
            flow = op("Write", handle=doubled["handle"], index=i, value=item, flow_in=flow)
            flow.set_shape([])
            return flow

        (doubled["flow_in"],) = count_to(op("Size", **source), body, doubled["flow_in"])
        results = [
            op("Gather", **doubled, indices=indices, dtype=tf.float32),
            *op("Concat", **pieces, dtype=tf.float32),
        ]
        packed = x
        if not suffix:
            other = new()
            other["flow_in"] = op("Unpack", **other, value=x)
            packed = op("Pack", **other, dtype=tf.float32)
        with tf.control_dependencies([op("Close", handle=new()["handle"])]):
            return [*results, tf.identity(packed)]

    return in_form("v1", function)


for suffix in ("", "V2"):
    case(f"tensor-array-old{suffix}", old_arrays(suffix), floats(3, 2))


def tensor_lists(x, indices):
    kind, free = {"element_dtype": tf.float32}, tf.constant(-1)

    def stack(items, shape=free, **options):
        return raw.TensorListStack(input_handle=items, element_shape=shape, **kind, **options)

    def put(items, index, item, **options):
        return raw.TensorListSetItem(input_handle=items, index=index, item=item, **options)

    rows = raw.TensorListFromTensor(tensor=x, element_shape=[-1])
    empty = raw.EmptyTensorList(element_shape=tf.shape(x)[1:], max_num_elements=-1, **kind)
    reserved = raw.TensorListReserve(element_shape=free, num_elements=3, **kind)
    pushed = raw.TensorListPushBack(input_handle=rows, tensor=-x[0])
    popped, last = raw.TensorListPopBack(input_handle=pushed, element_shape=free, **kind)
    pieces = raw.TensorListSplit(tensor=x, element_shape=free, lengths=np.int64([2, 0, 1]))
    (looped,) = count_to(3, lambda i, items: raw.TensorListPushBack(input_handle=items, tensor=x[i]), empty)
    (overwritten,) = count_to(3, lambda i, items: put(items, 1, x[i]), reserved)
    batch = raw.TensorListPushBackBatch(input_handles=tf.stack([rows, pushed]), tensor=x[:2])
    lists = [
        *(rows, empty, pushed, popped, looped, overwritten, batch[0], batch[1]),
        *(put(pushed, 0, x[2]), put(pushed, 1, x[2])),  # two changes to one version
        put(rows, 5, x[0], resize_if_index_out_of_bounds=True),
        raw.TensorListResize(input_handle=raw.TensorListResize(input_handle=rows, size=1), size=2),
        raw.TensorListScatter(tensor=x, indices=indices, element_shape=free),
        raw.TensorListScatterV2(tensor=x, indices=indices, element_shape=free, num_elements=7),
        raw.TensorListScatterV2(tensor=x, indices=indices, element_shape=free, num_elements=indices[2] - 1),
        raw.TensorListScatterIntoExistingList(input_handle=rows, tensor=x, indices=indices - indices[1:2] * [1, 0, 0]),
        raw.TensorListConcatLists(input_a=rows, input_b=pushed, **kind),
    ]
    return (
        [(stack(each), raw.TensorListLength(input_handle=each)) for each in lists],
        last,
        stack(reserved, [2], num_elements=3),
        raw.TensorListGetItem(input_handle=put(reserved, 0, x), index=2, element_shape=free, **kind),
        raw.TensorListGather(input_handle=pushed, indices=[3, 0, 3], element_shape=free, **kind),
        [raw.TensorListElementShape(input_handle=each, shape_type=tf.int32) for each in (empty, reserved, batch[0])],
        raw.TensorListConcat(input_handle=pieces, **kind),
        raw.TensorListConcatV2(
            input_handle=put(reserved, 1, x), element_shape=[-1, 2], leading_dims=np.int64([1, 3, 2]), **kind
        ),
    )


case("tensor-list", in_form("v2", tensor_lists), floats(3, 2), np.int32([4, 1, 0]))


def checks(x):
    checked = [tf.debugging.assert_less(x, 9.0), tf.debugging.assert_rank(x, 2), raw.PrintV2(input="")]
    with tf.control_dependencies(checked):
        y = tf.ensure_shape(raw.CheckNumerics(tensor=x, message="first"), [None, 3])
    return raw.Print(input=raw.CheckNumericsV2(tensor=y, message="second"), data=[y], first_n=0)


both("checks", checks, floats(2, 3))
case("checks-free-rank", checks, floats(2, 3), free=[None])
