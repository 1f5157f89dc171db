import numpy as np
import pytest
import torch

from cambium.nets import onednn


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
