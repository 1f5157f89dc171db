"""Ridge regression, class Gaussians and energy components, against independent calculations."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from cambium.heads.ridge import RIDGES, RandomFeatures, RidgeSums, best_ridge
from cambium.methods.e2_lora import ComplementUpdate, EnergyComponents, FullRankUpdate
from cambium.parts.alignment import ClassGaussians


def clusters(count, width, seed=0, classes=3):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % classes
    x = rng.normal(size=(classes, width))[labels] + rng.normal(size=(count, width))
    return torch.tensor(x, dtype=torch.float32), labels


@pytest.mark.parametrize("seed", range(4))
def test_ridge_from_sums_equals_the_joint_solution_in_any_order(seed, monkeypatch):
    monkeypatch.setattr("cambium.heads.ridge.BLOCK_VALUES", 200)
    (x, labels), lift = clusters(40, 6, seed), RandomFeatures(6, 10 + 20 * seed)
    sums = RidgeSums(lift.width, 3)
    for rows in np.array_split(np.random.default_rng(seed).permutation(40), 1 + seed):
        sums.add(lift, x[rows], labels[rows])
    h = (x.double() @ lift.matrix.double().T).relu()
    expected = Ridge(0.5, fit_intercept=False).fit(h, np.eye(3)[labels]).coef_.T
    np.testing.assert_allclose(sums.solve(0.5), expected, atol=1e-4)


@pytest.mark.parametrize(("count", "width"), [(50, 8), (50, 38), (30, 90)])
def test_the_search_finds_the_ridge_that_trying_all_would(count, width):
    (x, labels), fitted = clusters(count, width), int(0.8 * count)
    x, y = x.double(), np.eye(3)[labels]

    def error(ridge):
        fit = Ridge(ridge, fit_intercept=False, solver="svd").fit(x[:fitted], y[:fitted])
        return np.square(fit.predict(x[fitted:]) - y[fitted:]).mean()

    assert error(best_ridge(x, labels, fitted)) == pytest.approx(min(map(error, RIDGES)), rel=1e-3)


def test_a_class_that_comes_twice_has_the_moments_of_all_its_images():
    (x, labels), classes = clusters(60, 5), ClassGaussians(5)
    classes.add(x[:4], labels[:4], 0)
    classes.add(x[4:], labels[4:], 1)
    assert_close(classes.moments(1), (x[labels == 1].mean(0), x[labels == 1].T.cov()))


@pytest.mark.parametrize("spread", ["covariance", "variance", "centroids"])
def test_draws_have_the_classes_moments(spread):
    (x, labels), classes = clusters(300, 3), ClassGaussians(3, spread, 2)
    x[:, 1] += x[:, 0]
    classes.add(x, labels, 0)
    deviations, components = classes.draw(20_000, jitter=0.25)
    drawn = (deviations + classes.means[components])[20_000:40_000]
    expected = x[labels == 1].T.cov() + 0.25 * torch.eye(3)
    assert_close(drawn.mean(0), x[labels == 1].mean(0), atol=0.05, rtol=0)
    assert_close(drawn.T.cov().diagonal(), expected.diagonal(), atol=0, rtol=0.05)
    if spread != "centroids":
        wanted = expected[0, 1] * (spread == "covariance")
        assert_close(drawn.T.cov()[0, 1], wanted, atol=0.05, rtol=0)


def test_a_mean_follows_the_features_near_it():
    classes = ClassGaussians(1)
    classes.add(torch.tensor([[0.0], [10.0]]), np.array([0, 1]), 0)
    classes.compensate_drift(torch.tensor([[1.0], [12.0]]), torch.tensor([[4.0], [11.0]]), radius=2)
    weights = np.exp(-np.array([[1, 144], [81, 4]]) / 8) + 1e-5
    np.testing.assert_allclose(
        classes.means[:, 0], [0, 10] + weights @ [3, -1] / weights.sum(1), 1e-5
    )


def test_components_are_cut_as_lowering_the_share_step_by_step_would():
    kept, spectra = EnergyComponents(12, 4), [[90, 9, 0.9, 0.1], [50, 30, 19.99, 0.01]]
    updates = [
        torch.eye(12)[:, 4 * k : 4 * k + 4] * torch.tensor(e).sqrt() for k, e in enumerate(spectra)
    ]
    for update in updates:
        kept.add(update, torch.eye(4))
    assert_close(kept.update, sum(updates))
    for most in (7, 6, 5, 3):
        share = 0.99999
        while sum(ranks := [1 + (np.cumsum(e) <= share * 100).sum() for e in spectra]) > most:
            share -= 1e-5
        kept.cut(most)
        assert_close(
            kept.update, sum(u * (torch.arange(4) < r) for u, r in zip(updates, ranks, strict=True))
        )


def descend(parameters, gradients):
    optimiser = torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.1)
    for _ in range(5):
        for parameter, gradient in zip(parameters, gradients(), strict=True):
            parameter.grad = gradient
        optimiser.step()


@pytest.mark.parametrize("first", [True, False])
def test_the_small_forms_of_an_update_train_as_its_two_full_factors_do(first):
    target, basis = torch.randn(9, 4), torch.linalg.qr(torch.randn(9, 9)).Q
    torch.manual_seed(1)
    small = FullRankUpdate(9, 4) if first else ComplementUpdate(basis[:, :3].T.contiguous(), 4)
    torch.manual_seed(1)
    down = nn.Parameter(torch.empty(9, 4).uniform_(-0.5, 0.5) if first else torch.zeros(6, 4))
    up = nn.Parameter(torch.zeros(9, 9)) if first else basis[:, 3:]
    trained = [down, up][: 1 + first]
    descend(
        trained,
        lambda: torch.autograd.grad(F.mse_loss(up @ down, target, reduction="sum"), trained),
    )
    named = dict(small.named_parameters())
    with torch.no_grad():
        descend(
            list(named.values()), lambda: map(small.gradients(2 * (small() - target)).get, named)
        )
        assert_close(small(), up @ down)
