import numpy as np
import pytest
from helpers import digits, small_model
from sklearn.covariance import shrunk_covariance
from sklearn.metrics.pairwise import cosine_similarity

TRAIN, TEST = digits([0, 1], slice(20)) + digits([2], slice(3)), digits(range(3), slice(20, 25))


def learnt(method, **settings):
    model = small_model(method, settings=settings)
    model.learn(TRAIN.subset(slice(None, 30)))
    model.learn(TRAIN.subset(slice(30, None)))  # class 1 recurs
    x, test = (
        model.engine.features(s.with_view(model.engine.view)).double() for s in (TRAIN, TEST)
    )
    means = np.stack([x[TRAIN.labels == c].mean(0) for c in range(3)])
    return model.scores(TEST)["head"].numpy(), x.numpy(), means, test.numpy()


def test_simplecil_scores_are_cosines_to_unnormalised_means():
    scores, _, means, test = learnt("simplecil", scale=1)
    np.testing.assert_allclose(scores, cosine_similarity(test, means), atol=1e-5)


def test_lda_scores_are_mahalanobis_distances_with_equal_priors():
    scores, x, means, test = learnt("lda", shrinkage=0.3)
    residuals = x - means[TRAIN.labels]
    precision = np.linalg.inv(shrunk_covariance(residuals.T @ residuals / (43 - 3), 0.3))
    differences = test[:, None] - means
    expected = -np.einsum("ncd,de,nce->nc", differences, precision, differences) / 2
    np.testing.assert_allclose(scores - scores[:, :1], expected - expected[:, :1], atol=1e-2)


def test_whitened_cosines_discount_the_noise_in_each_mean():
    scores, x, means, test = learnt("whitened-cosine", shrinkage=0.3, scale=1)
    residuals, centre = x - means[TRAIN.labels], means.sum(0) / 4
    covariance = residuals.T @ residuals / (43 - 3)
    precision = np.linalg.inv(shrunk_covariance(covariance, 0.3))
    a, b = test - centre, means - centre
    squared = np.diag(b @ precision @ b.T)
    fitted = np.trace(precision @ covariance)
    signal = np.maximum(squared - fitted / (1 - 0.7 * fitted / 40) / [20, 20, 3], squared / 4)
    expected = a @ precision @ b.T / np.sqrt(np.outer(np.diag(a @ precision @ a.T), signal))
    np.testing.assert_allclose(scores, expected, atol=2e-3)


@pytest.mark.parametrize("method", ["lda", "simplecil", "whitened-cosine", "graft"])
def test_one_image_a_class_is_enough(method):
    model, images = small_model(method), digits(range(4), slice(1))
    model.learn(images)
    assert model.scores(images)["head"].argmax(1).tolist() == [0, 1, 2, 3]
