"""Tables and variables that are set up within the call, since a case has no init op."""

from functools import partial

import numpy as np
import tensorflow as tf

from graphkiln.signature import STRING
from tests.ops.table import case, floats, ints
from tests.support.control import FORMS, in_form

raw = tf.raw_ops
WORDS = np.array([[b"b", b"\xff\0"], [b"", b"?"]], STRING)
KEYS = [b"a", b"b", b"", b"\xff\0"]


def in_order(*steps):
    """Run each step after the last, and give the tensors that they give."""
    results, last = [], []
    for step in steps:
        with tf.control_dependencies(last):
            last = tf.nest.flatten(step())
        results += [each for each in last if isinstance(each, tf.Tensor) and not each.dtype._is_ref_dtype]
    return results


def static_table(version, words):
    table = getattr(raw, f"HashTable{version}")(key_dtype=tf.string, value_dtype=tf.int64)
    return in_order(
        lambda: getattr(raw, f"InitializeTable{version}")(table_handle=table, keys=KEYS, values=np.int64([5, 6, 7, 8])),
        lambda: getattr(raw, f"LookupTableFind{version}")(table_handle=table, keys=words, default_value=np.int64(-1)),
        lambda: getattr(raw, f"LookupTableSize{version}")(table_handle=table),
    )


def mutable_table(make, version, row, ids, values):
    table, zero = make(value_dtype=tf.float32), tf.zeros(row)

    def call(name, **operands):
        return lambda: getattr(raw, f"LookupTable{name}{version}")(table_handle=table, **operands)

    find = call("Find", keys=np.int64([2**40, 3, 4, 9]), default_value=zero - 1)
    removal = [call("Remove", keys=ids[:1]), find] if version else []
    return in_order(find, call("Insert", keys=ids, values=values), find, *removal, call("Size"))


def exported_table(version, ids, values):
    table = getattr(raw, f"MutableHashTable{version}")(key_dtype=tf.int64, value_dtype=tf.float32)
    keys, values = in_order(
        lambda: getattr(raw, f"LookupTableImport{version}")(table_handle=table, keys=ids, values=values),
        lambda: list(
            getattr(raw, f"LookupTableExport{version}")(table_handle=table, Tkeys=tf.int64, Tvalues=tf.float32)
        ),
    )
    order = tf.argsort(tf.ensure_shape(keys, [None]))
    return tf.gather(keys, order), tf.gather(values, order)


IDS = np.int64([3, 2**40, 4, 4])
for version in ("", "V2"):
    case(f"table-static{version}", partial(static_table, version), WORDS)
    case(f"table-exported{version}", partial(exported_table, version), IDS, floats(4))
    for kind, row, options in [("MutableHashTable", (), {}), ("MutableHashTableOfTensors", (2,), {"value_shape": [2]})]:
        make = partial(getattr(raw, kind + version), key_dtype=tf.int64, **options)
        case(f"table-{kind}{version}", partial(mutable_table, make, version, row), IDS, floats(4, *row))
dense = partial(raw.MutableDenseHashTableV2, empty_key=np.int64(-1), deleted_key=np.int64(-2), value_shape=[2])
case("table-dense", partial(mutable_table, dense, "V2", (2,)), IDS, floats(4, 2))

ROWS, PLACES = np.int32([[2], [0]]), np.int32([[2, 1], [0, 0]])
CHANGES = "Add Max Min Sub Update".split()


def reference_variable(make, x, rows, places):
    variable = make(shape=[3, 2], dtype=tf.float32)
    writes = [
        partial(raw.Assign, value=x),
        partial(raw.AssignAdd, value=x),
        partial(raw.AssignSub, value=x[::-1]),
        partial(raw.StridedSliceAssign, begin=[1], end=[3], strides=[1], value=x[:2]),
        partial(raw.ScatterMul, indices=rows, updates=1.5),
        *(partial(getattr(raw, f"Scatter{name}"), indices=rows, updates=x[1:, None]) for name in CHANGES),
        *(partial(getattr(raw, f"ScatterNd{name}"), indices=places, updates=x[0]) for name in CHANGES),
    ]
    is_set = partial(raw.IsVariableInitialized, ref=variable)
    return in_order(is_set, *(lambda write=write: write(ref=variable) * 1 for write in writes), is_set)


def resource_variable(x, rows, places):
    handle = raw.VarHandleOp(shape=[3, 2], dtype=tf.float32, shared_name="v")
    writes = [
        partial(raw.AssignVariableOp, resource=handle, value=x),
        partial(raw.AssignAddVariableOp, resource=handle, value=x),
        partial(raw.AssignSubVariableOp, resource=handle, value=x[::-1]),
        partial(raw.ResourceStridedSliceAssign, ref=handle, begin=[1], end=[3], strides=[1], value=x[:2]),
        partial(raw.ResourceScatterMul, resource=handle, indices=rows, updates=1.5),
    ]
    for name in CHANGES:
        writes.append(
            partial(getattr(raw, f"ResourceScatter{name}"), resource=handle, indices=rows, updates=x[1:, None])
        )
        writes.append(partial(getattr(raw, f"ResourceScatterNd{name}"), ref=handle, indices=places, updates=x[0]))
    read = partial(raw.ReadVariableOp, resource=handle, dtype=tf.float32)
    is_set = partial(raw.VarIsInitializedOp, resource=handle)
    return in_order(
        is_set, *(step for write in writes for step in (write, read)), is_set, partial(raw.VariableShape, input=handle)
    )


def counts(start):
    old, new = raw.Variable(shape=[], dtype=tf.int32), raw.VarHandleOp(shape=[], dtype=tf.int32, shared_name="count")
    return in_order(
        lambda: [raw.Assign(ref=old, value=start), raw.AssignVariableOp(resource=new, value=start)],
        *[lambda: [raw.CountUpTo(ref=old, limit=99), raw.ResourceCountUpTo(resource=new, limit=99, T=tf.int32)]] * 2,
    )


def temporary(x):
    total = raw.TemporaryVariable(shape=[0], dtype=tf.float32, var_name="total")
    total = raw.AssignAdd(ref=raw.Assign(ref=total, value=x, validate_shape=False), value=x * x)
    return raw.DestroyTemporaryVariable(ref=total, var_name="total")


def written_in_bodies(x):
    """Adds up the positive rows."""
    handle = raw.VarHandleOp(shape=[2], dtype=tf.float32, shared_name="total")
    read = partial(raw.ReadVariableOp, resource=handle, dtype=tf.float32)

    def add(row):
        return in_order(lambda: raw.AssignAddVariableOp(resource=handle, value=row), read)[0]

    def step(index, seen):
        with tf.control_dependencies([seen := seen + tf.cond(x[index, 0] > 0, lambda: add(x[index]), read)]):
            return index + 1, tf.ensure_shape(seen, [2])

    return in_order(
        lambda: raw.AssignVariableOp(resource=handle, value=tf.ones(2)),
        lambda: tf.while_loop(lambda index, _: index < tf.shape(x)[0], step, (0, tf.zeros(2)), parallel_iterations=1),
        read,
    )


case("variable-reference", partial(reference_variable, raw.VariableV2), floats(3, 2), ROWS, PLACES)
case("variable-resource", resource_variable, floats(3, 2), ROWS, PLACES)
case("variable-counts", counts, ints())
case("variable-temporary", temporary, floats(3))
for form in FORMS:
    case(f"variable-in-bodies-{form}", in_form(form, written_in_bodies), np.float32([[1, 2], [-3, 4], [5, 6]]))
