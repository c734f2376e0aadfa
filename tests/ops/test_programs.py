"""Random programs of nested branches, loops, lists, host ops and variables, against TensorFlow."""

import os
import random

import numpy as np
import pytest

from tests.ops.table import floats
from tests.support.answers import assert_same
from tests.support.control import FORMS, in_form
from tests.support.graphs import tensorflow_answers, trace

tf = pytest.importorskip("tensorflow")

SEEDS = range(int(os.environ.get("GRAPHKILN_TEST_PROGRAMS", "4")))


class Program:
    """Every step takes and gives a matrix of two columns, and may read any that came before it."""

    def __init__(self, seed, count):
        self.random, self.count = random.Random(seed), count
        self.handle = tf.raw_ops.VarHandleOp(shape=[2], dtype=tf.float32, shared_name="total")

    def block(self, x, seen, depth):
        for _ in range(self.random.randint(1, 2)):
            steps = [self.plain, self.through_text, self.remembered]
            steps += [self.branch, self.case, self.loop, self.mapped, self.listed] * 2 if depth else []
            x = self.random.choice(steps)(x, seen := [*seen, x], depth - 1)
        return x

    def later(self, seen, depth):
        """A block that is the same however often TensorFlow traces it."""
        seed = self.random.random()

        def block(x):
            outer, self.random = self.random, random.Random(seed)
            x = self.block(x, seen, depth)
            self.random = outer
            return x

        return block

    def plain(self, x, seen, depth):
        return tf.sin(x + tf.reduce_sum(self.random.choice(seen), 0))

    def through_text(self, x, seen, depth):
        return x + tf.strings.to_number(tf.as_string(tf.shape(x)[0])) / 4

    def remembered(self, x, seen, depth):
        with tf.control_dependencies([tf.raw_ops.AssignAddVariableOp(resource=self.handle, value=tf.cos(x[0]))]):
            return x + self.total() / 8

    def total(self):
        return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=tf.float32)

    def branch(self, x, seen, depth):
        predicate = self.random.choice([x[0, 0] > 0.1, self.count > 1, tf.identity(True), tf.size(x) > 2])
        then, otherwise = self.later(seen, depth), self.random.choice([self.later(seen, depth), tf.identity])
        return tf.cond(predicate, lambda: then(x), lambda: otherwise(x))

    def case(self, x, seen, depth):
        arms = [self.later(seen, depth) for _ in range(3)]
        return tf.switch_case(self.count, [lambda arm=arm: arm(x) for arm in arms])

    def loop(self, x, seen, depth):
        count, body = self.random.choice([self.count, 0, 2, tf.shape(x)[0]]), self.later(seen, depth)
        step = lambda i, y: (i + 1, tf.reshape(body(y), tf.shape(y)))  # noqa: E731
        shapes = tf.TensorShape([]), tf.TensorShape([None, 2])
        return tf.while_loop(lambda i, _: i < count, step, (0, x), shapes, parallel_iterations=1)[1]

    def mapped(self, x, seen, depth):
        body, previous = self.later(seen, depth), self.random.choice([0.0, 0.5])
        step = lambda last, row: tf.reshape(body(row[None] + last * previous), [2])  # noqa: E731
        return tf.scan(step, x, tf.zeros(2), parallel_iterations=1)

    def listed(self, x, seen, depth):
        rows = tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False, element_shape=[2]).unstack(x)
        return rows.write(rows.size(), self.block(x, seen, depth)[0] * rows.read(0)).stack()[1:]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", FORMS)
def test_a_random_program_gives_tensorflows_answers(tmp_path, form, seed):
    def function(x, count):
        program = Program(seed, count)
        with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=program.handle, value=x[0])]):
            x = tf.identity(x)
        with tf.control_dependencies([x := program.block(x, [], depth=3)]):
            return x, program.total()

    calls = [[floats(rows, 2), np.int32(count)] for rows, count in ((3, 0), (1, 1), (2, 3))]
    traced = trace(in_form(form, function), calls[0], [[None, 2], []])
    engine = traced.load(tmp_path, device="cpu")
    for arrays in calls:
        answers = engine.run(dict(zip(traced.inputs, arrays, strict=True))).values()
        for got, want in zip(answers, tensorflow_answers(traced, arrays), strict=True):
            assert_same(got, want)
