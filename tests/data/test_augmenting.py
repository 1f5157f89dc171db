import numpy as np
import pytest
import torch
from helpers import encoded, noise
from PIL import Image

from cambium import View
from cambium.data.augmenting import augment
from cambium.data.objects import read_pair
from cambium.engine.batches import decode_batch

IMAGE = noise(shape=(6, 6, 3))
COPIES = torch.tensor(IMAGE).expand(600, -1, -1, -1)


def test_a_batch_gets_every_shift_and_its_mirror_image_and_nothing_else():
    padded = np.pad(IMAGE, ((1, 1), (1, 1), (0, 0)))
    crops = [padded[top : top + 6, left : left + 6] for top in range(3) for left in range(3)]
    found = augment(COPIES, View(size=6, resize=6, shift=1), np.random.default_rng(0))
    assert {i.numpy().tobytes() for i in found} == {
        c[:, ::s].tobytes() for c in crops for s in (1, -1)
    }


def test_jitter_changes_brightness_or_contrast_or_nothing():
    grey = COPIES // 4 + 96  # never clipped
    view = View(size=6, resize=6, shift=0, flip=False, jitter=True)
    found = augment(grey, view, np.random.default_rng(0))
    added = found.mean((1, 2, 3)) - grey.float().mean()
    factors = found[..., 0].std((1, 2)) / grey[0, ..., 0].float().std()
    brighter, stretched = added.abs() > 1e-3, (factors - 1).abs() > 1e-4
    assert not (brighter & stretched).any()
    assert [brighter.sum(), stretched.sum()] == pytest.approx([200, 200], abs=35)
    assert [*added.aminmax(), *(50 * torch.stack(factors.aminmax()))] == pytest.approx(
        [-63, 63, 10, 90], abs=2
    )


def test_a_crop_of_a_stored_view_equals_the_decoders():
    view = View(size=32, resize=32, flip=False, augmented=True)
    images = read_pair(noise(shape=(1, 32, 32, 3)), [0]).with_view(view)
    found = augment(torch.tensor(images.sources[0].pixels)[None], view, np.random.default_rng(3))
    assert (found - decode_batch(images, np.random.default_rng(3))).abs().max() < 1.01


@pytest.mark.parametrize("shape", [(2, 6, 6), (2, 6, 6, 3)])
@pytest.mark.parametrize("changes", [{}, {"grey": True}, {"size": 10, "border": 2}, {"resize": 8}])
def test_arrays_and_their_files_give_the_same_pixels(shape, changes):
    arrays, view = noise(shape=shape), View(**{"size": 6, "resize": 6} | changes)
    files = [encoded(Image.fromarray(pixels)) for pixels in arrays]
    direct, decoded = (decode_batch(read_pair(x, [0, 1]).with_view(view)) for x in (arrays, files))
    assert torch.equal(direct, decoded)
    assert read_pair(arrays, [0, 1]).ids == read_pair(list(arrays), [0, 1]).ids
