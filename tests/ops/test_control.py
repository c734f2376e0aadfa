"""What the table cannot show of control flow: what is left out, what fails, and what it costs."""

import numpy as np
import pytest

import graphkiln
from graphkiln.errors import InputError, ModelError, UnsupportedError
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.ir.replay import rebuild
from graphkiln.ir.values import dtype_of, shape_of
from graphkiln.runtime.executor import Executor
from graphkiln.runtime.host import lists
from graphkiln.signature import STRING
from graphkiln.tfgraph.contexts import MAX_DEPTH
from tests.ops import table
from tests.ops.table import floats
from tests.support.answers import assert_same
from tests.support.control import FORMS, in_form
from tests.support.graphs import Traced, tensorflow_answers, trace
from tests.support.pictures import photo, saved

tf = pytest.importorskip("tensorflow")

X = floats(2, 3)
YES = np.asarray(True)


@pytest.fixture(params=FORMS)
def load(request, tmp_path):
    """An engine for a function in each form, with every size free unless `shapes` are given."""

    def make(function, *arrays, shapes=None, **options):
        traced = trace(in_form(request.param, function), arrays, shapes or [[None] * each.ndim for each in arrays])
        return traced.load(tmp_path, device="cpu", **options)

    return make


def run(engine, *arrays):
    return list(engine.run(dict(zip(engine.inputs, arrays, strict=True))).values())


def ops_of(engine):
    return [node.op_type for node in engine.executor.plan.graph.all_nodes() if node.op_type != "Identity"]


def places(engine):
    return [segment.where for _, segment in engine.executor.plan.all_segments()]


def unsupported(x):
    """There is no lowering for a transpose by a permutation that is not constant."""
    return tf.transpose(x, tf.argsort(tf.shape(x)), name="refused")


def test_an_arm_that_is_never_taken_need_not_be_supported(load):
    def function(x):
        training, outside = tf.compat.v1.placeholder_with_default(False, []), unsupported(x)
        return tf.cond(training, lambda: unsupported(x) + outside, lambda: tf.exp(x))

    assert ops_of(load(function, X)) == ["Exp"]


def test_refusals_within_bodies_are_all_listed(load):
    def function(x, flag):
        first = tf.cond(flag, lambda: unsupported(x), lambda: x)
        return first, tf.while_loop(lambda y: y[0, 0] < 1, lambda y: [tf.reshape(unsupported(y), tf.shape(y))], [x])

    with pytest.raises(
        UnsupportedError, match=r"Cannot convert 2 .*\n  Transpose: .* at 'cond/.*refused.*', 'while/.*refused'"
    ):
        load(function, X, YES)


def test_an_arm_whose_shapes_do_not_fit_fails_only_if_it_is_taken(load):
    def function(x, flag):
        return tf.cond(flag, lambda: x + np.float32([1, 2]), lambda: -x)

    engine = load(function, X, YES, shapes=[[None, None], []])
    narrowed = Executor(rebuild(engine.executor.plan.graph, [X.shape, ()]), None)
    for call in (narrowed, engine.executor):
        assert_same(call([X, ~YES[...]])[0], -X)
        with pytest.raises(InputError, match="add"):
            call([X, YES])


def test_an_output_from_inside_an_arm_needs_that_arm(tmp_path):
    engine = trace(lambda x, flag: tf.raw_ops.Switch(data=x, pred=flag)[1] * 2, [X, YES]).load(tmp_path, device="cpu")
    assert_same(run(engine, X, True)[0], X * 2)
    with pytest.raises(InputError, match="branch that is not taken"):
        run(engine, X, False)


def test_reference_forms_are_the_plain_ones(tmp_path):
    recording = table.record("loop-with-cond-v1")
    graph = pb.GraphDef.FromString(recording.fixed.graph_def)
    for node in graph.node:
        if node.op in ("Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch"):
            node.op = f"Ref{node.op}"
    traced = Traced(graph.SerializeToString(), recording.fixed.inputs, recording.fixed.outputs)
    for got, want in zip(traced.run(tmp_path, recording.arrays, device="cpu"), recording.answers, strict=True):
        assert_same(got, want)


def test_damaged_control_flow_is_a_model_error(tmp_path):
    recording, random = table.record("loop-nested-v1"), np.random.default_rng(0)
    refused = 0
    for _ in range(40):
        graph = pb.GraphDef.FromString(recording.fixed.graph_def)
        node = random.choice([node for node in graph.node if node.op in ("Enter", "Exit", "Merge", "Switch")])
        node.input[random.integers(len(node.input))] = random.choice(graph.node).name
        try:
            Traced(graph.SerializeToString(), recording.fixed.inputs, recording.fixed.outputs).load(
                tmp_path, device="cpu"
            )
        except ModelError:
            refused += 1
    assert refused > 20


def test_absurd_nesting_is_refused(tmp_path):
    def function(x, flag):
        for _ in range(MAX_DEPTH + 2):
            x = tf.raw_ops.Switch(data=x, pred=flag)[1]
        return x

    with pytest.raises(UnsupportedError, match="nested too deeply"):
        trace(function, [X, YES]).load(tmp_path, device="cpu")


def test_a_failed_assertion_gives_its_message_and_data(load):
    def function(x):
        with tf.control_dependencies([tf.Assert(tf.reduce_all(x > 0), ["must be positive:", x], summarize=2)]):
            return tf.sqrt(x)

    engine = load(function, X[0])
    assert "If" not in ops_of(engine)
    with pytest.raises(InputError, match=r"must be positive: \[1.0 -2.0 ...\]"):
        run(engine, [1, -2, 3])


def test_an_assertion_speaks_before_the_node_that_it_guards(load):
    def function(x):
        with tf.control_dependencies([tf.debugging.assert_equal(tf.size(x), 6, "six are needed")]):
            x = tf.reshape(x, [2, 3])
        with tf.control_dependencies([tf.debugging.assert_less(x, 9.0, "too large")]):
            return x + 1

    with pytest.raises(InputError, match="six are needed"):
        run(load(function, X), floats(2, 2))


def test_an_assertion_comes_before_a_loop_that_would_not_end(load):
    def function(step):
        with tf.control_dependencies([tf.debugging.assert_positive(step, message="no progress")]):
            return tf.while_loop(lambda i: i < 10, lambda i: [i + step], [0])

    engine = load(function, np.asarray(1, np.int32))
    assert places(engine) == ["cpu", "host", "cpu"]
    with pytest.raises(InputError, match="no progress"):
        run(engine, 0)


def test_an_assertion_in_a_body_is_kept_and_runs_only_there(load):
    def function(x, flag):
        def checked(row):
            with tf.control_dependencies([tf.debugging.assert_less(row, 9.0, "too large")]):
                return tf.ones([])

        return tf.cond(flag, lambda: tf.map_fn(checked, x), lambda: x[:, 0])

    engine = load(function, X, YES)
    assert_same(run(engine, X + 20, False)[0], X[:, 0] + 20)
    with pytest.raises(InputError, match="too large"):
        run(engine, X + np.float32([[0], [20]]), True)


def test_an_assertion_that_shapes_prove_is_gone(load):
    def function(x):
        with tf.control_dependencies([tf.Assert(tf.shape(x)[1] > 2, ["narrow"])]):
            return tf.exp(tf.ensure_shape(x, [None, 3]))

    assert ops_of(load(function, X, shapes=[[None, 3]])) == ["Exp"]


@pytest.mark.parametrize(
    ("function", "shape", "bad", "message"),
    [
        (lambda x: tf.debugging.check_numerics(x, "logits"), [None], [1, np.inf], "logits: .* NaN or Inf"),
        (lambda x: tf.debugging.check_numerics(x, "logits"), [None], [np.nan], "logits: .* NaN or Inf"),
        (lambda x: tf.ensure_shape(x, [3, 2]), [None, None], X, r"must have the shape \[3, ?2\], and has \[2 3\]"),
        (lambda x: tf.ensure_shape(x, [2, None]), None, X[..., None], "must have the shape"),
        (lambda x: tf.ensure_shape(x, [2, None]), None, X[:, 0], "must have the shape"),
    ],
)
def test_checks_refuse_bad_data(tmp_path, function, shape, bad, message):
    with pytest.raises(InputError, match=message):
        trace(function, [X], [shape]).run(tmp_path, [bad], device="cpu")


@pytest.mark.parametrize("dtype", [np.float32, STRING])
def test_an_index_outside_a_list_is_refused(load, dtype):
    x = X.astype(dtype) if dtype != STRING else np.full((2, 3), b"a", STRING)

    def function(x, write, read):
        return tf.TensorArray(x.dtype, 2, element_shape=[3]).scatter(write, x).read(read)

    engine = load(function, x, np.int32([0, 1]), np.asarray(0, np.int32))
    assert_same(run(engine, x, [1, 0], 0)[0], x[1])
    for arrays in ((x, [0, 1], -1), (x, [0, 1], 2), (x, [-1, 0], 0), (x[:, :2], [0, 1], 0)):
        with pytest.raises(InputError):
            run(engine, *arrays)


def test_a_tensor_array_is_written_once_and_through_its_flow(tmp_path):
    twice = in_form("v1", lambda x, at: tf.TensorArray(tf.float32, 2).scatter(at, x).stack())
    with pytest.raises(InputError, match="written twice"):
        trace(twice, [X, np.int32([1, 1])]).run(tmp_path, [X, np.int32([1, 1])], device="cpu")

    def stale(x):
        array = tf.TensorArray(tf.float32, 1, element_shape=x.shape)
        with tf.control_dependencies([array.write(0, x).flow]):
            return array.read(0)

    with pytest.raises(UnsupportedError, match="the array that it returns is not used"):
        trace(in_form("v1", stale), [X]).load(tmp_path, device="cpu")


def test_a_map_is_one_loop_that_carries_no_list(load):
    engine = load(lambda x: tf.map_fn(tf.exp, x), X, shapes=[[None, 3]])
    (loop,) = (node for node in engine.executor.plan.graph if node.op_type == "Loop")
    assert places(engine) == ["cpu"]
    assert all(shape_of(value) == () for value in loop.attributes["body"].value.outputs[:-1])
    assert engine.outputs["y0"].shape == (None, 3)


def test_a_write_to_a_list_in_python_copies_nothing():
    first = lists.new(np.int32(1000), np.int32(-1), np.float32(0), np.int32(-1))
    store, items = first.written.items, first
    for index in range(1000):
        items = lists.put(items, index, np.asarray(index, np.float32), grows=False, once=True)
    assert items.written.items is store
    assert (len(store), first.written.items) == (1000, {})


def test_shapes_survive_a_loop_of_host_ops(load):
    def function(text):
        parse = lambda line: tf.strings.to_number(tf.strings.split([line]).values)  # noqa: E731
        return tf.map_fn(parse, text, fn_output_signature=tf.TensorSpec([3]))

    engine = load(lambda text: tf.reshape(function(text), [-1, 3]) * 1, np.array([b""], STRING))
    assert_same(run(engine, [b"1 2 3", b"4 5 6"])[0], np.float32([[1, 2, 3], [4, 5, 6]]))
    assert run(engine, np.empty(0, STRING))[0].shape == (0, 3)
    with pytest.raises(InputError):
        run(engine, [b"1 2 3", b"4 5"])


def convolving(x, flag):
    def layer(y):
        return tf.nn.conv2d(y, floats(3, 3, 2, 2, low=-0.3, high=0.3), 1, "SAME") * floats(2)

    return tf.cond(
        flag, lambda: tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, layer(y)), (0, x))[1], lambda: x
    )


def test_bodies_are_rewritten_and_narrowed(load):
    x = floats(1, 4, 4, 2)
    engine = load(convolving, x, YES, shapes=[[None, 4, 4, 2], []], precision="fp16")
    (conv,) = (node for node in engine.executor.plan.graph.all_nodes() if node.op_type == "Conv")
    assert "Mul" not in ops_of(engine)
    assert dtype_of(conv.outputs[0]) == np.float16
    assert_same(run(engine, x, True)[0], tensorflow_answers(trace(convolving, [x, YES]), [x, YES])[0], "fp16")


@pytest.mark.parametrize("name", ["loop-nested-v2", "loop-changing-shapes-v1", "loop-lists-v1", "map-v2", "checks-v2"])
def test_control_flow_survives_saving_and_specialising(tmp_path, name):
    recording = table.record(name)
    recording.free.load(tmp_path, device="cpu").save(tmp_path / "model.engine")
    executor = graphkiln.load(tmp_path / "model.engine", device="cpu").executor
    graph, arrays = executor.plan.graph, recording.arrays
    for known in ([each.shape for each in arrays], arrays):
        for got, want in zip(Executor(rebuild(graph, known), None)(arrays), recording.answers, strict=True):
            assert_same(got, want)
    for got, want in zip(executor(arrays), recording.answers, strict=True):
        assert_same(got, want)


def test_a_masked_lstm_skips_padding_wherever_it_lies(tmp_path):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    ids = keras.Input([None], dtype="int32")
    lstm = keras.layers.LSTM(3, return_sequences=True, return_state=True)
    model = tf.Module()
    model.layers = keras.Model(ids, lstm(keras.layers.Embedding(5, 2, mask_zero=True)(ids)))
    model.weights = [weight.value for weight in model.layers.weights]
    serve = tf.function(lambda ids: model.layers(ids), input_signature=[tf.TensorSpec([None, None], tf.int32)])
    tf.saved_model.save(model, str(tmp_path / "m"), serve)
    engine = graphkiln.load(tmp_path / "m", device="cpu")
    assert places(engine) == ["cpu"]
    ids = np.int32([[0, 0, 3, 4], [3, 0, 4, 0], [0, 0, 0, 0]])
    for got, want in zip(run(engine, ids), serve(ids), strict=True):
        assert_same(got, want.numpy())


def test_the_rank_that_a_model_notes_for_a_host_op_is_used(tmp_path):
    def flipped(data):
        picture = tf.io.decode_image(data, 3)
        picture.set_shape([None, None, 3])
        return tf.image.flip_left_right(picture)[::2, ..., 0]

    model, data = tf.Module(), saved(photo(3, 4), "PNG")
    serve = tf.function(flipped, input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
    tf.saved_model.save(model, str(tmp_path / "m"), serve)
    assert_same(run(graphkiln.load(tmp_path / "m", device="cpu"), data)[0], serve(data).numpy())


@pytest.mark.parametrize("form", FORMS)
def test_variables_and_tables_reach_bodies(tmp_path, form):
    v1 = tf.compat.v1

    def function(words):
        weights = v1.Variable(X, use_resource=form == "v2")
        vocabulary = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [0, 1]), -1)

        def embed(word):
            index = vocabulary.lookup(word)
            return tf.cond(index >= 0, lambda: tf.gather(weights, index), lambda: tf.zeros(3))

        return tf.map_fn(embed, words, fn_output_signature=tf.float32)

    with tf.Graph().as_default(), v1.Session() as session:
        words = v1.placeholder(tf.string, [None])
        rows = in_form(form, function)(words)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(
            session, str(tmp_path / "m"), {"words": words}, {"rows": rows}, v1.tables_initializer()
        )
    (got,) = run(graphkiln.load(tmp_path / "m", device="cpu"), [b"b", b"?", b"a"])
    assert_same(got, np.stack([X[1], np.zeros(3, np.float32), X[0]]))
