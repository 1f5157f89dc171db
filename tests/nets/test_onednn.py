import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from cambium.nets import kernels, onednn


@pytest.mark.parametrize("seed", range(8))
def test_padding_never_shows_in_a_product(seed):
    rng = np.random.default_rng(seed)
    images, width, classes = rng.integers(130, 700, 3)
    a, b = rng.normal(size=(images, width)), rng.normal(size=(width, classes))
    found = onednn.growing_product(torch.tensor(a).float(), torch.tensor(b).float())
    np.testing.assert_allclose(found, a @ b, atol=1e-3)


@pytest.mark.skipif(not onednn.has_onednn(), reason="needs an x86 CPU")
def test_ever_more_images_and_classes_take_few_shapes(monkeypatch):
    shapes = set()

    def recording(a, b):
        shapes.add((len(a), b.shape[1]))
        return a @ b

    monkeypatch.setattr(onednn, "product", recording)
    for classes in range(257, 513):
        onednn.growing_product(torch.ones(2 * classes, 64), torch.ones(64, classes))
    assert shapes == {(2 * classes, classes) for classes in range(288, 513, 32)}


@pytest.fixture
def fresh_trials():
    onednn.can_multiply.cache_clear()
    onednn.can_convolve.cache_clear()
    yield
    onednn.can_multiply.cache_clear()
    onednn.can_convolve.cache_clear()


@pytest.mark.skipif(not onednn.has_onednn(), reason="needs an x86 CPU")
def test_the_installed_operators_pass_their_trials_in_any_mode(fresh_trials):
    with torch.inference_mode(), torch.autocast("cpu"):
        assert onednn.can_multiply(torch.float32)
        assert onednn.can_convolve(torch.float32)


@pytest.mark.parametrize("fault", ["missing", "other arguments", "other result"])
@pytest.mark.parametrize(
    "name",
    [
        "_linear_pointwise",
        "_reorder_linear_weight",
        "_convolution_pointwise",
        "_reorder_convolution_weight",
    ],
)
def test_a_private_operator_that_has_changed_is_not_used(name, fault, fresh_trials, monkeypatch):
    operators = torch.ops.mkldnn

    class Changed:
        def __getattr__(self, asked):
            if asked != name:
                return getattr(operators, asked)
            if fault == "missing":
                raise AttributeError(name)
            if fault == "other arguments":
                return lambda *arguments: getattr(operators, name)(*arguments, 1, 2)
            return lambda first, *rest: getattr(operators, name)(2 * first, *rest)

    monkeypatch.setattr(torch.ops, "mkldnn", Changed())
    linear, convolution = kernels.Linear(8, 4).requires_grad_(False), kernels.Convolution(3, 4, 3)
    x, a = torch.rand(2, 3, 8, 8), torch.rand(256, 256)
    with torch.no_grad():
        assert_close(linear(x), F.linear(x, linear.weight, linear.bias))
        assert_close(convolution(x), F.conv2d(x, convolution.weight, convolution.bias))
        assert_close(onednn.product(a, a), a @ a)
