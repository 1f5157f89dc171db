"""What counts as a photo's content: orientation, colour profile and bit depth, but no metadata."""

import io
import struct
import zlib

import numpy as np
import pytest
from helpers import PROPHOTO, encoded, in_prophoto, noise, private_tags
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from cambium import CambiumError, View
from cambium.data.bit_depth import FULL_RANGE, choose_range, value_span
from cambium.data.decoding import Photo, as_file, decode
from cambium.data.metadata import without_metadata
from cambium.data.objects import read_unlabelled
from cambium.encoders.screening import ImageValidator

PIXELS = noise(shape=(24, 32, 3))
IMAGE = Image.fromarray(PIXELS)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
STORED_VIEW = View(colour_profiles=False, pixel_range=FULL_RANGE)


def decoded(content, **options):
    return np.asarray(decode(content, **options))


def pixel_ids(*images, view=None):
    keys = ImageValidator(1, False, False).keys(read_unlabelled(list(images)), view or View())
    return [key.pixels for key in keys]


def png_of_16_bit_colour(values, exif=b""):
    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    height, width, _ = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0))
    tags = chunk(b"eXIf", exif) if exif else b""
    body = chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + header + tags + body


def tiff_of_16_bit_colour(values, compressed):
    height, width, _ = values.shape
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if compressed else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 8}
    tags |= {277: 3, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("tag", "kind"), [(282, 2), (271, 5), (34665, 2), (34853, 2)])
def test_a_mistyped_exif_tag_does_not_stop_a_photo(format, tag, kind):
    entries = sorted([(274, 3, 1, b"\6"), (tag, kind, 1 if kind == 5 else 3, b"\10")])
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2)
    exif += b"".join(struct.pack("<HHI4s", *entry) for entry in entries) + bytes(4)
    upright = np.rot90(decoded(encoded(IMAGE, format)), -1)
    content = encoded(IMAGE, format, exif=exif)
    assert np.array_equal(decoded(content), upright)
    assert np.array_equal(decoded(as_file(decode(content))), upright)
    assert np.array_equal(decoded(as_file(Image.open(io.BytesIO(content)))), upright)


def test_exif_that_is_no_exif_does_not_stop_a_photo():
    assert np.array_equal(decoded(encoded(IMAGE, exif=b"Exif\0\0nonsense")), PIXELS)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_a_colour_profile_is_applied_unless_the_model_ignores_them(format):
    pale = (PIXELS // 2 + 64).astype(np.uint8)
    content = encoded(Image.fromarray(in_prophoto(pale)), format, icc_profile=PROPHOTO)
    for file in (content, as_file(Image.open(io.BytesIO(content)))):
        assert np.abs(decoded(file) - pale.astype(int)).mean() < 1
        assert np.array_equal(decoded(file, colour_profiles=False), in_prophoto(pale))
    assert np.abs(in_prophoto(pale) - pale.astype(int)).mean() > 10


@pytest.mark.parametrize("profile", [SRGB, b"damaged", PROPHOTO[:200]], ids=["srgb", "junk", "cut"])
def test_a_profile_that_says_nothing_changes_nothing(profile):
    assert np.array_equal(decoded(encoded(IMAGE, icc_profile=profile)), PIXELS)


def test_transparency_survives_a_profile():
    content = encoded(Image.new("RGBA", (1, 1), (90, 20, 20, 0)), icc_profile=PROPHOTO)
    assert decoded(content).tolist() == [[[255] * 3]]


@pytest.mark.parametrize(
    "write",
    [
        png_of_16_bit_colour,
        lambda values: tiff_of_16_bit_colour(values, compressed=False),
        lambda values: tiff_of_16_bit_colour(values, compressed=True),
        as_file,
    ],
)
def test_ten_bits_of_colour_in_a_16_bit_file_keep_their_contrast(write):
    values = np.rint(PIXELS * (1023 / 255)).astype(np.uint16)
    assert np.array_equal(Photo.read(write(values)).deep, values)
    assert np.array_equal(decoded(write(values), pixel_range=(0, 1023)), PIXELS)
    assert decoded(write(values), pixel_range=FULL_RANGE).max() <= 4


def test_16_bit_colour_is_turned_upright():
    exif = Image.Exif()
    exif[274] = 6
    content = png_of_16_bit_colour(np.rot90(PIXELS).astype(np.uint16) * 257, exif.tobytes()[6:])
    assert np.array_equal(decoded(content), PIXELS)


@pytest.mark.parametrize(
    ("span", "expected"),
    [
        ((3, 1020), (0, 1023)),
        ((200, 3100), (0, 4095)),
        ((0, 65535), FULL_RANGE),
        ((29000, 31000), (28500, 31500)),
        ((7, 7), (0, 255)),
    ],
)
def test_the_range_is_a_cameras_depth_or_a_thermal_band(span, expected):
    assert choose_range(*span) == expected


def test_hot_and_dead_pixels_do_not_widen_the_range():
    values = np.repeat(np.uint16([0, 7000, 8000, 65535]), [3, 5000, 5000, 3])
    assert value_span(values) == (7000, 8000)


def test_an_image_beyond_the_range_is_refused_rather_than_seen_as_white():
    with pytest.raises(CambiumError, match=r"40000\.\.40000.*0\.\.1023.*pixel_range"):
        decode(as_file(np.full((8, 8), 40000, np.uint16)), pixel_range=(0, 1023))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_the_same_whatever_its_tags_and_however_it_is_given(format):
    plain = encoded(IMAGE, format)
    tagged = encoded(IMAGE, format, exif=private_tags(), comment=b"hello", icc_profile=SRGB)
    opened = Image.open(io.BytesIO(plain))
    forms = (plain, tagged, opened, opened.convert("RGB"), np.array(opened), encoded(opened))
    assert plain != tagged
    assert len(set(pixel_ids(*forms))) == 1


def test_a_grey_array_is_the_same_photo_as_its_file():
    grey = PIXELS[..., 0]
    in_array = ImageValidator(1, False, False).keys(
        read_unlabelled(grey[None].repeat(2, 0)), View()
    )
    assert pixel_ids(encoded(Image.fromarray(grey))) == [in_array[0].pixels]


def test_orientation_profile_and_low_bits_count_as_content():
    deep = PIXELS[..., 0].astype(np.uint16) * 257
    images = (
        encoded(IMAGE),
        encoded(IMAGE, exif=private_tags(orientation=3)),
        encoded(IMAGE, icc_profile=PROPHOTO),
        deep,
        deep ^ 1,
    )
    assert len(set(pixel_ids(*images))) == 5
    assert len(set(pixel_ids(*images, view=STORED_VIEW))) == 3
    assert pixel_ids(Image.open(io.BytesIO(images[2]))) == pixel_ids(images[2])


@given(
    format=st.sampled_from(["JPEG", "MPO", "PNG", "WEBP", "TIFF", "AVIF"]),
    orientation=st.integers(1, 8),
    profile=st.sampled_from([None, SRGB, PROPHOTO]),
    mode=st.sampled_from(["RGB", "L"]),
    progressive=st.booleans(),
)
@settings(max_examples=80, derandomize=True, deadline=None)
def test_removing_metadata_leaves_the_photo_and_nothing_private(
    format, orientation, profile, mode, progressive
):
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", "PRIVATE")
    image = IMAGE.convert(mode)
    options = {"exif": private_tags(orientation), "comment": b"PRIVATE", "xmp": b"<x>PRIVATE</x>"}
    options |= {"pnginfo": text, "icc_profile": profile, "progressive": progressive}
    options |= {"save_all": True, "append_images": [image]} if format == "MPO" else {}
    content = encoded(image, format, **options) + b"PRIVATE" * (format != "AVIF")
    bare = without_metadata(content)
    assert b"PRIVATE" in content
    assert b"PRIVATE" not in bare
    assert set(Image.open(io.BytesIO(bare)).getexif()) <= {274}
    assert np.array_equal(decoded(bare), decoded(content))
    assert without_metadata(bare) == bare
