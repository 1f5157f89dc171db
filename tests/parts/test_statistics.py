import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.covariance import oas, shrunk_covariance
from torch.testing import assert_close

from cambium.heads.statistics import ClassStatistics, oas_shrinkage, shrunk, whitening


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 6))
def test_sums_in_any_order_equal_the_direct_calculation(seed, parts):
    rng = np.random.default_rng(seed)
    labels = np.r_[0:4, rng.integers(4, size=40)]
    x = (100 + rng.normal(size=(44, 6))).astype(np.float32)
    statistics = ClassStatistics(6, pooled=True)
    statistics.grow(4)
    for rows in np.array_split(rng.permutation(44), parts):
        statistics.add(torch.tensor(x[rows]), labels[rows])
    means = np.stack([x[labels == c].mean(0, dtype=np.float64) for c in range(4)])
    residuals = x - means[labels]
    np.testing.assert_allclose(statistics.means, means, rtol=1e-13)
    np.testing.assert_allclose(statistics.covariance, residuals.T @ residuals / 40, atol=1e-9)


@pytest.mark.parametrize("samples", [3, 30, 3000])
def test_shrinkage_equals_scikit_learns(samples):
    x = np.random.default_rng(0).normal(size=(samples, 10)) * np.arange(1, 11)
    covariance = torch.tensor(x.T @ x / samples)
    expected, shrinkage = oas(x, assume_centered=True)
    assert oas_shrinkage(covariance, samples) == pytest.approx(shrinkage)
    np.testing.assert_allclose(shrunk(covariance, shrinkage), expected)


def test_copies_of_one_feature_have_no_covariance():
    statistics = ClassStatistics(5, pooled=True)
    statistics.grow(2)
    statistics.add(torch.randn(2, 5).repeat(3, 1), np.array([0, 1] * 3))
    assert not statistics.covariance.any()


def summed(x, labels):
    statistics = ClassStatistics(x.shape[1], pooled=True)
    statistics.grow(5)
    statistics.add(torch.tensor(x), labels)
    return statistics


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 29))
def test_subtracting_and_absorbing_equal_summing_directly(seed, cut):
    rng = np.random.default_rng(seed)
    x, labels, order = 10 + rng.normal(size=(30, 4)), rng.integers(5, size=30), rng.permutation(5)
    rest = summed(x, labels)
    rest.add(torch.tensor(x[cut:]), labels[cut:], sign=-1)
    assert_close(rest.tensors, summed(x[:cut], labels[:cut]).tensors, atol=1e-9, rtol=0)
    rest.absorb(summed(x[cut:], np.argsort(order)[labels[cut:]]), torch.tensor(order))
    assert_close(rest.tensors, summed(x, labels).tensors, atol=1e-9, rtol=0)


@pytest.mark.parametrize("samples", [60, 1000])
def test_the_whitened_variance_is_that_of_new_samples(samples):
    x = np.random.default_rng(0).normal(size=(samples + 3000, 200)) / np.arange(1, 201) ** 0.5
    matrix, variance = whitening(summed(x[:samples], np.arange(samples) % 5), 0.3)
    assert variance == pytest.approx(((x[samples:] @ matrix.numpy()) ** 2).sum(1).mean(), rel=0.1)


@pytest.mark.parametrize("shrinkage", [0.01, 0.89, 1.0])
@pytest.mark.parametrize("wide_from", [10, 1000])
def test_whitening_inverts_the_shrunk_covariance_at_any_width(monkeypatch, wide_from, shrinkage):
    monkeypatch.setattr("cambium.heads.statistics.NUMPY_ROWS", wide_from)
    x, statistics = torch.randn(400, 150) @ torch.randn(150, 150), ClassStatistics(150, True)
    statistics.grow(1)
    statistics.add(x, np.zeros(400, int))
    covariance = np.cov(x.T)
    precision = np.linalg.inv(shrunk_covariance(covariance, shrinkage))
    matrix, variance = whitening(statistics, shrinkage)
    fitted = np.trace(precision @ covariance)
    np.testing.assert_allclose(matrix @ matrix.T, precision, atol=1e-5)
    assert variance == pytest.approx(fitted / (1 - (1 - shrinkage) * fitted / 399), rel=1e-4)
