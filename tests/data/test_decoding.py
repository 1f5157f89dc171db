import numpy as np
import pytest
import torch
from helpers import encoded, noise
from PIL import Image

from cambium import CambiumError
from cambium.data.decoding import as_file, decode

PIXELS = noise()
GREY = PIXELS[:, :, 0]
GREY_AS_RGB = np.repeat(GREY[:, :, None], 3, 2)


def decoded(content):
    return np.asarray(decode(content))


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(1, PIXELS), (2, PIXELS[:, ::-1]), (3, PIXELS[::-1, ::-1]), (6, np.rot90(PIXELS))],
)
@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_exif_orientation_is_applied_once(orientation, stored, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(Image.fromarray(stored), format, exif=exif, lossless=True)
    assert np.array_equal(decoded(content), PIXELS)


def test_a_cmyk_jpeg_keeps_its_colour():
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert np.abs(decoded(encoded(red, "JPEG")).astype(int) - (255, 0, 0)).max() <= 2


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled_not_clipped(format):
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    assert np.array_equal(decoded(encoded(deep, format)), GREY_AS_RGB)


def test_grey_and_palette_images_become_rgb():
    assert np.array_equal(decoded(encoded(Image.fromarray(GREY))), GREY_AS_RGB)
    palette = Image.new("P", (2, 1))
    palette.putpalette([10, 20, 30, 40, 50, 60])
    palette.putpixel((1, 0), 1)
    assert decoded(encoded(palette, "GIF")).tolist() == [[[10, 20, 30], [40, 50, 60]]]
    assert decoded(encoded(palette, transparency=0)).tolist() == [[[255] * 3, [40, 50, 60]]]


@pytest.mark.parametrize(("mode", "colour"), [("RGBA", (0, 0, 0, 51)), ("LA", (0, 51))])
def test_transparency_is_put_on_white(mode, colour):
    assert decoded(encoded(Image.new(mode, (1, 1), colour))).tolist() == [[[204] * 3]]


def test_a_jpeg_is_reduced_no_further_than_asked():
    content = encoded(Image.new("RGB", (1600, 1200)), "JPEG")
    assert decode(content).size == (1600, 1200)
    assert decode(content, least_side=256).size == (400, 300)


@pytest.mark.parametrize("least_side", [None, 1])
@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_a_truncated_file_is_an_error(format, least_side):
    content = encoded(Image.fromarray(noise(shape=(64, 64, 3))), format)
    with pytest.raises(CambiumError, match="truncated"):
        decode(content[: len(content) // 2], least_side)


def test_postscript_is_not_handed_to_ghostscript():
    with pytest.raises(CambiumError, match="supported format"):
        decode(encoded(Image.fromarray(PIXELS), "EPS"))


def test_too_many_pixels_are_refused_from_the_header():
    with pytest.raises(CambiumError, match="limit for an image, 210 megapixels"):
        decode(b"P5 20000 20000 255\n")


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(PIXELS),
        PIXELS / 255,
        PIXELS.astype(np.int64),
        torch.tensor(PIXELS).permute(2, 0, 1) / 255,
        np.dstack([PIXELS, np.full_like(GREY, 255)]),
    ],
)
def test_all_forms_of_one_image_give_one_file(image):
    assert as_file(image) == as_file(PIXELS)
    assert np.array_equal(decoded(as_file(image)), PIXELS)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (PIXELS / 128 - 1, "without normalisation"),
        (PIXELS.astype(float), "must lie in 0..1"),
        (np.full((4, 4), np.nan), "span nan"),
        (np.zeros(64), r"not \(64,\)"),
        (np.zeros((0, 4)), "shape"),
    ],
)
def test_arrays_that_are_no_images_are_refused(image, cause):
    with pytest.raises(CambiumError, match=cause):
        as_file(image)
