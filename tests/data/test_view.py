import numpy as np
import torch
from helpers import noise
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms

from cambium.data.view import PILOT_VIEW, View


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(30, 400), st.integers(30, 400))
def test_the_clean_view_equals_torchvision(height, width):
    image = Image.fromarray(noise(shape=(height, width, 3)))
    view = PILOT_VIEW.replace(mean=(0.4, 0.5, 0.6), std=(0.1, 0.2, 0.3))
    reference = transforms.Compose(
        [
            transforms.Resize(256, transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize(view.mean, view.std),
        ]
    )
    found = view.normalise(torch.tensor(np.asarray(view.centre(image)))[None])[0]
    assert torch.equal(found, reference(image))


def test_random_crops_are_distributed_as_torchvisions():
    image, rng = Image.new("RGB", (64, 32)), np.random.default_rng(0)
    ours = np.array([image.crop(PILOT_VIEW.random_box(*image.size, rng)).size for _ in range(1500)])
    draw = transforms.RandomResizedCrop.get_params
    theirs = np.array([draw(image, (0.05, 1), (3 / 4, 4 / 3))[:1:-1] for _ in range(1500)])
    assert (ks_2samp(ours, theirs).pvalue > 0.01).all()


def test_half_of_the_augmented_images_are_mirrored():
    image, rng = Image.linear_gradient("L").rotate(90), np.random.default_rng(0)
    crops = [np.asarray(View(size=8, resize=8).augment(image, rng)) for _ in range(400)]
    assert 170 < sum(crop[0, 0] > crop[0, -1] for crop in crops) < 230


def test_a_long_strip_gives_its_centre():
    strip = np.zeros((1, 2_000_000), np.uint8)
    strip[0, 999_990:1_000_010] = 200
    assert (np.asarray(PILOT_VIEW.centre(Image.fromarray(strip))) == 200).all()
