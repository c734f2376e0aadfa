"""Variables and tables that one call leaves changed for the next."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphkiln
from graphkiln.errors import InputError
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.tensors import encode_tensor
from tests.ops.table import floats
from tests.support.answers import assert_same
from tests.support.graphs import Traced, trace
from tests.support.sessions import session

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1


def exported(folder, function, *specs, **members):
    """An engine for `function(model, ...)`, and the function itself with variables of its own."""
    model = tf.Module()
    for name, member in members.items():
        setattr(model, name, member)
    serve = tf.function(lambda *inputs: {"y": function(model, *inputs)}, input_signature=specs, autograph=False)
    tf.saved_model.save(model, str(folder / "m"), serve)
    return graphkiln.load(folder / "m", device="cpu"), lambda *inputs: serve(*inputs)["y"].numpy()


def run(engine, *arrays):
    (result,) = engine.run(dict(zip(engine.inputs, arrays, strict=True))).values()
    return result


@pytest.fixture
def counter(tmp_path):
    def add(model, step):
        total = model.total.assign_add(step)
        with tf.control_dependencies([tf.debugging.assert_less(total, 10_000, "too much")]):
            return tf.identity(total)

    return exported(tmp_path, add, tf.TensorSpec([], tf.int32), total=tf.Variable(5))[0]


def test_state_lasts_until_it_is_reset_and_is_not_saved(counter, tmp_path):
    counter.prepare()
    assert [run(counter, 1), run(counter, 2)] == [6, 8]
    counter.save(tmp_path / "saved.engine")
    again = graphkiln.load(tmp_path / "saved.engine", device="cpu")
    assert [run(again, 1), run(again, 1), run(counter, 1)] == [6, 7, 9]
    counter.reset()
    assert run(counter, 1) == 6


def test_a_call_that_fails_changes_nothing(counter):
    with pytest.raises(InputError, match="too much"):
        run(counter, 10_000)
    assert run(counter, 0) == 5


def test_no_update_is_lost_between_threads(counter):
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: run(counter, 1), range(200))) == list(range(6, 206))


def test_a_stateful_recurrence_follows_tensorflow_from_call_to_call(tmp_path):
    def recur(model, steps):
        def step(index):
            with tf.control_dependencies([model.state.assign(tf.tanh(steps[index] + model.state @ model.weights))]):
                return [index + 1]

        tf.while_loop(lambda index: index < tf.shape(steps)[0], step, [0])
        return model.state.read_value()

    variables = {"state": tf.Variable(floats(1, 3)), "weights": tf.Variable(floats(3, 3))}
    engine, reference = exported(tmp_path, recur, tf.TensorSpec([None, 1, 3]), **variables)
    assert [segment.where for _, segment in engine.executor.plan.all_segments()] == ["host", "cpu", "host"]
    for length in (2, 0, 3):
        got = run(engine, floats(length, 1, 3))
        assert_same(got, reference(floats(length, 1, 3)))
        got[...] = 0  # which must not reach the state


def test_a_variable_may_grow(tmp_path):
    def append(model, more):
        return model.seen.assign(tf.concat([model.seen, more], 0))

    engine, _ = exported(tmp_path, append, tf.TensorSpec([None]), seen=tf.Variable([1.0], shape=[None]))
    assert [run(engine, more).tolist() for more in ([2], [3, 4])] == [[1, 2], [1, 2, 3, 4]]


def test_a_table_keeps_what_a_call_puts_in(tmp_path):
    def count(model, words):
        counts = model.table.lookup(words) + 1
        model.table.insert(words, counts)
        return counts

    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    engine, reference = exported(tmp_path, count, tf.TensorSpec([None], tf.string), table=table)
    for words in ([b"a", b"b"], [b"b", b"c", b"b"], [b"a", b"b", b"c"]):
        assert_same(run(engine, words), reference(words))


def test_a_variable_that_no_answer_depends_on_is_dropped(tmp_path):
    def function(model, x):
        model.calls.assign_add(1)
        return model.scratch.assign(x * 2) + 1

    engine, _ = exported(tmp_path, function, tf.TensorSpec([]), calls=tf.Variable(0), scratch=tf.Variable(0.0))
    assert [segment.where for segment in engine.executor.plan.segments] == ["cpu"]
    assert run(engine, 3) == 7


def test_a_write_that_only_another_signature_reads_still_counts_as_state(tmp_path):
    model = tf.Module()
    model.level = tf.Variable(0.0)
    functions = {"get": lambda x: {"y": x + model.level}, "set": lambda x: {"y": model.level.assign(x)}}
    signatures = {name: tf.function(each, [tf.TensorSpec([])], autograph=False) for name, each in functions.items()}
    tf.saved_model.save(model, str(tmp_path / "m"), signatures)
    assert graphkiln.load(tmp_path / "m", signature="get", device="cpu").executor.state is None
    assert graphkiln.load(tmp_path / "m", signature="set", device="cpu").executor.state is not None


def test_a_write_in_an_arm_that_is_never_taken_leaves_a_constant(tmp_path):
    with session() as opened:
        x, scale = v1.placeholder(tf.float32, []), v1.get_variable("scale", initializer=3.0)
        training = v1.placeholder_with_default(False, [])
        y = tf.cond(training, lambda: scale.assign_add(x) * x, lambda: scale * x)
        opened.run(scale.initializer)
        v1.saved_model.simple_save(opened, str(tmp_path / "m"), {"x": x}, {"y": y})
    engine = graphkiln.load(tmp_path / "m", device="cpu")
    assert engine.executor.state is None
    assert run(engine, 2) == 6


def test_the_init_op_runs_after_the_checkpoint_is_restored(tmp_path):
    with session() as opened:
        x, saved = v1.placeholder(tf.float32, []), v1.get_variable("saved", initializer=0.0)
        local = v1.get_local_variable("local", initializer=0.0)
        opened.run(saved.assign(4))
        v1.saved_model.simple_save(opened, str(tmp_path / "m"), {"x": x}, {"y": x + local}, local.assign(saved * 2).op)
    assert run(graphkiln.load(tmp_path / "m", device="cpu"), 1) == 9


def test_a_variable_with_no_saved_value_must_be_set_before_it_is_read(tmp_path):
    def accumulate(x, start):
        total = v1.get_variable("total", [], use_resource=True)
        return tf.cond(start, lambda: total.assign(x), lambda: total.assign_add(x))

    engine = trace(accumulate, [floats(), np.asarray(True)]).load(tmp_path, device="cpu")
    with pytest.raises(InputError, match="'total', which nothing has given a value"):
        run(engine, 1, False)
    assert [run(engine, *call) for call in ((1, True), (2, False), (7, True), (1, False))] == [1, 3, 7, 8]


def test_a_frozen_graph_may_still_hold_the_updates_of_its_averages(tmp_path):
    def function(x):
        with tf.control_dependencies([v1.get_variable("mean", [], use_resource=False).assign_sub(x)]):
            return x * 2

    traced = trace(function, [floats()])
    graph = pb.GraphDef.FromString(traced.graph_def)
    (mean,) = (node for node in graph.node if node.name == "mean")
    mean.CopyFrom(pb.NodeDef(name="mean", op="Const", attr={"value": {"tensor": encode_tensor(floats())}}))
    engine = Traced(graph.SerializeToString(), traced.inputs, traced.outputs).load(tmp_path, device="cpu")
    assert engine.executor.state is None
    assert run(engine, 2) == 4
