import numpy as np
import pytest
import torch
from helpers import noise
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cambium.data import resizing
from cambium.data.view import View

SIDES = st.integers(3, 40)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(SIDES, SIDES, SIDES, st.booleans())
def test_a_device_makes_pillows_very_bytes(interpolation, height, width, more, squash):
    size = max(height, width) + more
    view = View(size=size, resize=size + 3, interpolation=interpolation, squash=squash)
    pixels = noise(size, (4, height, width, 3))
    images, batch = list(map(Image.fromarray, pixels)), torch.from_numpy(pixels)
    assert np.array_equal(resizing.centres(batch, view), np.stack([*map(view.centre, images)]))
    ours, theirs = np.random.default_rng(size), np.random.default_rng(size)
    expected = np.stack([view.augment(image, theirs) for image in images])
    assert np.array_equal(resizing.crops(batch, view, ours), expected)
