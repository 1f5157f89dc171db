import numpy as np
import pytest
import torch
from helpers import digits, learnt
from scipy.optimize import minimize_scalar
from torch.nn import functional as F
from torch.testing import assert_close

import cambium
from cambium import CambiumError
from cambium.model import cross_validation
from cambium.model.calibration import Calibration


def test_the_temperature_minimises_the_smoothed_cross_entropy():
    logits = 2 * torch.randn(2000, 5)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    found = Calibration.fit("holdout", 7 * logits, labels.numpy(), logits[:, 0]).temperature
    best = minimize_scalar(
        lambda t: F.cross_entropy(
            7 * logits.double() / t, labels, label_smoothing=0.5 / 2002
        ).item(),
        bounds=(1, 50),
    )
    assert found == pytest.approx(best.x, rel=1e-3)
    assert found == pytest.approx(7, rel=0.1)


@pytest.mark.parametrize("count", [99, 999, 4999])
def test_a_threshold_is_the_order_statistic_of_its_rate(count):
    tops = (torch.randperm(count) + 1.0) / (count + 1)
    found = Calibration.fit("holdout", torch.randn(count, 2), np.zeros(count, int), tops)
    assert [found.threshold(rate) for rate in (0.01, 0.05, 0.29)] == pytest.approx(
        [0.01, 0.05, 0.29]
    )


@pytest.mark.parametrize(("rate", "cause"), [(0.01, "at least 99 held-out"), (5, "such as 0.05")])
def test_a_rate_that_cannot_be_kept_is_refused(rate, cause):
    with pytest.raises(CambiumError, match=cause):
        learnt(digits([0, 1])).predict(digits([0], slice(1)), unknown=rate)


def test_a_fold_is_scored_by_a_model_that_never_learnt_it():
    images = digits([0, 1], slice(8)) + digits([2], slice(3))
    model = learnt(images)
    scores = cross_validation.CrossValidator(model.method.head, model.ledger, [0], [1, 2]).scores(2)
    zeros = images.of_classes([0])
    zeros = zeros.subset(np.argsort(model.ledger.ranks[:8]))
    x = F.normalize(model.method.encode(zeros.with_view(model.engine.view)).float())
    along = (x - x.mean(0)) @ torch.linalg.svd(x - x.mean(0)).Vh[0]
    for half in np.array_split(along.argsort().numpy(), 2):
        others = learnt(zeros.subset(np.setdiff1d(range(8), half)), images.of_classes([1, 2]))
        assert_close(scores[half], others.scores(zeros.subset(half))["head"], atol=1e-2, rtol=0)


def test_confidence_and_unknown_hold_on_new_digits():
    model, test = learnt(digits(range(6), slice(0, 170, 4))), digits(range(8), slice(1, 170, 2))
    found = cambium.evaluate(model, test, unknown=0.2)
    assert 0 < found.false_rejections < 20  # the folds err on the careful side
    assert found.false_rejections < 100 - found.false_acceptances
    assert cambium.calibrate(model, digits(range(8), slice(0, 170, 2))) == 6 * 42
    found = cambium.evaluate(model, test, unknown=0.2)
    assert found.calibration_error < 5
    assert found.false_rejections == pytest.approx(20, abs=6)


def test_among_many_classes_the_rivals_are_the_most_similar(monkeypatch):
    monkeypatch.setattr(cross_validation, "ALL_CANDIDATES", 3)
    monkeypatch.setattr(cross_validation, "CANDIDATES_EACH", 2)
    model = learnt(digits(range(10)))
    on_average = model.scores(digits([3]))["head"].mean(0)
    assert cross_validation.candidate_classes(model.method.head, [3], 10) == sorted(
        on_average.topk(3).indices.tolist()
    )
