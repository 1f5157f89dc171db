import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score

from cambium import metrics


def evaluate(scores, labels, totals):
    answers = metrics.Answers.of(scores, labels, totals)
    return metrics.accuracies(answers, labels, scores.shape[1], totals)


def test_evaluation_equals_a_hand_calculation():
    # Classes 0-2 are the first stage, 3-6 the second.
    rows = [
        (0, [9, 1, 2, 3, 4, 5, 6]),  # right
        (0, [8, 9, 2, 3, 4, 5, 6]),  # wrong within its stage
        (0, [8, 1, 2, 9, 4, 5, 6]),  # another stage's class, but right within its own
        (1, [1, 9, 2, 3, 4, 5, 6]),  # right
        (3, [1, 2, 3, 9, 4, 5, 6]),  # right
        (4, [9, 8, 7, 6, 1, 5, 0]),  # sixth best
        (5, [1, 2, 3, 4, 5, 9, 6]),  # right
        (5, [1, 2, 3, 4, 5, 9, 6]),  # right
    ]
    labels, scores = map(np.array, zip(*rows, strict=True))
    found = evaluate(scores, labels, totals=[3, 7])
    assert (found.top1, found.top5) == (62.5, 87.5)
    assert (found.old, found.new, found.by_stage) == (50, 75, [50, 75])
    assert found.per_class == [pytest.approx(100 / 3), 100, None, 100, 0, 100, None]
    assert found.per_class_mean == pytest.approx((100 / 3 + 300) / 5)
    assert (found.inter_task_confusion, found.stage_confusion.tolist()) == (25, [[3, 1], [1, 3]])
    assert found.task_accuracy == 75


def test_forgetting_and_backward_transfer_equal_a_hand_calculation():
    matrix = [[80], [90, 60], [70, 65, 99]]
    assert metrics.forgetting(matrix) == ((90 - 70) + (60 - 65)) / 2
    assert metrics.forgetting(matrix, including_last=True) == ((90 - 70) + 0) / 2
    assert metrics.backward_transfer(matrix) == ((70 - 80) + (65 - 60)) / 2


def test_undefined_metrics_are_none():
    assert metrics.forgetting([[80]]) is metrics.backward_transfer([[80]]) is None
    assert metrics.forgetting([[None], [None, 60], [None, 50, 10]]) == 10
    first = evaluate(np.ones((2, 1)), np.array([0, 0]), [1])
    assert (first.old, first.top5) == (None, 100)
    assert evaluate(np.ones((0, 2)), np.zeros(0, int), [2]).top1 is None


def test_equal_scores_do_not_all_count_as_right():
    found = evaluate(np.zeros((10, 10)), np.arange(10), [10])
    assert (found.top1, found.top5, found.task_accuracy) == (10, 50, 10)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.lists(st.integers(2, 4), min_size=3, max_size=5))
def test_metrics_agree_with_scikit_learn(seed, sizes):
    totals = np.cumsum(sizes).tolist()
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(totals[-1]), rng.integers(totals[-1], size=30)]
    scores = rng.normal(size=(len(labels), totals[-1]))
    found = evaluate(scores, labels, totals)
    assert found.top5 == pytest.approx(100 * top_k_accuracy_score(labels, scores, k=5))
    balanced = balanced_accuracy_score(labels, scores.argmax(1))
    assert found.per_class_mean == pytest.approx(100 * balanced)
    assert found.top1 <= min(found.task_accuracy, 100 - found.inter_task_confusion) + 1e-9


def test_calibration_error_by_hand():
    confidences, right = np.array([1.0, 0.96, 0.5, 0.5, 0.7]), np.array([1, 0, 1, 0, 1], bool)
    # The bins: |1 - 1.96| for the first two, 0 for the next two, and 0.3 for the last.
    assert metrics.calibration_error(confidences, right) == pytest.approx(100 * 1.26 / 5)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 1000))
def test_ties_rank_by_label_in_the_top_five_and_within_a_stage(seed):
    rng, totals = np.random.default_rng(seed), [2, 7, 12]
    scores, labels = rng.integers(3, size=(20, 12)).astype(float), rng.integers(12, size=20)
    found, stages = metrics.Answers.of(scores, labels, totals), metrics.stage_of_classes(totals)
    for row, label in enumerate(labels):
        ranked = sorted(range(12), key=lambda c: (-scores[row, c], c))
        assert found.in_top_5[row] == (label in ranked[:5])
        own = [c for c in ranked if stages[c] == stages[label]]
        assert found.right_in_stage[row] == (own[0] == label)
