"""The measures, on answers that are wrong in known ways."""

import numpy as np
import pytest

from graphkiln import InputError, Thresholds
from graphkiln.ir import Builder, Model
from graphkiln.signature import Signature, TensorSpec
from graphkiln.verify.comparison import Comparison, Kind
from tests.support.nets import rows


def failures(kind, got, want, precision="int8", labels=None, are_few=False):
    got, want = ({"y": each} if isinstance(each, np.ndarray) else each for each in (got, want))
    signature = Signature({}, {name: TensorSpec(array.dtype, array.shape) for name, array in want.items()})
    comparison = Comparison(Model(Builder().graph, signature), dict.fromkeys(want, kind))
    comparison.add(got, want, len(want["y"]), labels)
    measures = comparison.measures(Thresholds(), precision, on_probes=False, are_few=are_few)
    return [each.name for each in measures if not each.passed]


def swapped(count, confident=900, close=100):
    """Probabilities, and the same with `count` of each kind given to the runner-up."""
    want = np.float32([[0.6, 0.3, 0.1]] * confident + [[0.46, 0.44, 0.1]] * close)
    got = want.copy()
    got[: count[0]] = got[len(got) - count[1] :] = [0.44, 0.46, 0.1]
    return got, want


@pytest.mark.parametrize(
    ("count", "failed"),
    [((9, 91), []), ((10, 1), ["top-1 agreement where confident"]), ((1, 100), ["top-1 agreement"])],
)
def test_a_classifier_needs_99_percent_where_it_is_confident_and_90_of_all(count, failed):
    assert failures(Kind.PROBABILITIES, *swapped(count)) == failed


@pytest.mark.parametrize(("lost", "count"), [(10, 0), (11, 1)])
def test_it_may_lose_one_point_of_accuracy(lost, count):
    assert len(failures(Kind.PROBABILITIES, *swapped((0, lost)), labels=np.zeros(1000, int))) == count


def test_on_a_few_samples_agreement_is_not_enough():
    got, want = np.float32([[0.55, 0.35, 0.1]]), np.float32([[0.6, 0.3, 0.1]])
    assert (failures(Kind.PROBABILITIES, got, want), failures(Kind.PROBABILITIES, got, want, are_few=True)) == (
        [],
        ["error"],
    )


def test_one_wrong_sample_among_many_fails():
    want = rows(1000, 8)
    assert failures(Kind.NUMBERS, np.concatenate([want[:-1], 0 * want[:1]]), want) == ["error of the worst sample"]


def test_neither_an_offset_nor_a_mask_hides_an_error():
    signal = rows(10, 8)
    assert "error" in failures(Kind.NUMBERS, 100 - signal, 100 + signal)
    assert "error" in failures(Kind.NUMBERS, np.where(signal < 0, -1e12, 0), np.where(signal < 0, -1e12, signal))


@pytest.mark.parametrize("stray", [np.nan, np.inf])
def test_what_is_not_finite_must_be_so_on_both_sides(stray):
    plain, spoilt = np.float32([[1, 2]]), np.float32([[1, stray]])
    assert failures(Kind.NUMBERS, spoilt, plain) and failures(Kind.NUMBERS, plain, spoilt)
    assert not failures(Kind.NUMBERS, spoilt, spoilt)


def test_another_shape_fails():
    assert failures(Kind.NUMBERS, rows(2, 3), rows(2, 4)) == ["its shape is [2, 3], and the reference's is [2, 4]"]


def test_ids_must_all_be_equal():
    assert failures(Kind.EXACT, np.arange(1000).clip(1), np.arange(1000)) == ["equal values"]


def test_detections_match_in_any_order_but_not_when_moved_relabelled_or_lost():
    boxes = np.float32([[[0, 0, 10, 10], [20, 20, 40, 40], [5, 50, 9, 70], [0, 0, 0, 0]]])
    want = {"y": boxes, "scores": np.float32([[0.9, 0.8, 0.7, 0]]), "classes": np.float32([[1, 2, 2, 0]])}
    assert not failures(Kind.DETECTIONS, {name: array[:, [1, 0, 2, 3]] for name, array in want.items()}, want)
    for change in ({"y": boxes + 4}, {"classes": want["classes"] * 0}, {name: 0 * each for name, each in want.items()}):
        assert "matched detections" in failures(Kind.DETECTIONS, want | change, want)
    assert failures(Kind.DETECTIONS, want | {"scores": want["scores"] / 2}, want) == ["error"]


@pytest.mark.parametrize("wrong", [{"min_agreement": 90}, {"max_error": -1}, {"max_error": np.nan}])
def test_a_threshold_is_a_share(wrong):
    with pytest.raises(InputError, match="must be a share"):
        Thresholds(**wrong)
