import pytest

from tests.ops.table import floats
from tests.support.answers import assert_same
from tests.support.graphs import trace

tf = pytest.importorskip("tensorflow")


@pytest.mark.timeout(60)
def test_a_transpose_that_is_its_own_inverse_is_not_sunk_for_ever(tmp_path):
    arrays = [floats(2, 3, 4), floats(2, 4, 3)]
    [got] = trace(lambda a, b: tf.transpose(a, [0, 2, 1]) + b, arrays).run(tmp_path, arrays, device="cpu")
    assert_same(got, arrays[0].transpose(0, 2, 1) + arrays[1])
