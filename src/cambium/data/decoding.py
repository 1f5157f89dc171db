"""The one decoder: whatever an image is stored as, it comes out as upright 8-bit RGB."""

import io
import math
import re
import warnings
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from cambium.errors import CambiumError, needs_extra

VERSION = 1  # part of every cache key: raise it when decoded pixels change

# A file's content decides its format. The list keeps out those that Pillow hands to other programs.
FORMATS = ("PNG", "PPM", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "JPEG2000", "AVIF")
EXTENSIONS = frozenset(
    {"png", "ppm", "pgm", "pbm", "pnm", "jpg", "jpeg", "jpe", "jfif", "mpo", "bmp", "gif", "webp"}
    | {"tif", "tiff", "jp2", "avif", "heic", "heif", "hif"}
)
HEIF_START = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1)", re.DOTALL)
RAW_HEADER = re.compile(rb"P([56]) ([1-9]\d{0,5}) ([1-9]\d{0,5}) 255\n")

# Phones take 200 megapixels. Pillow warns above its setting and refuses twice as many, in all its
# decoders, for the whole process. A program that has chosen its own setting keeps it.
MOST_PIXELS, PILLOWS_SETTING = 210_000_000, 2**30 // 4 // 3
if Image.MAX_IMAGE_PIXELS == PILLOWS_SETTING:
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_image_name(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in EXTENSIONS


def decode(content: bytes, least_side: int | None = None) -> Image.Image:
    """With `least_side`, a JPEG is decoded at the smallest scale that keeps both sides as long."""
    try:
        image = _open(content)
        if least_side and isinstance(image, JpegImageFile):  # for HEIC it would be the thumbnail
            image.draft(None, (least_side, least_side))
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise CambiumError(f"larger than the limit for an image, {limit} megapixels") from None
    except UnidentifiedImageError:
        raise CambiumError("not an image of a supported format" if content else "empty") from None
    except Exception as error:  # Pillow's parsers raise many types on damaged files
        raise CambiumError(str(error) or type(error).__name__) from error


def _open(content: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        if not HEIF_START.match(content):
            raise
    with needs_extra("Reading HEIC", "heic"):
        import pillow_heif

    pillow_heif.register_heif_opener()
    return Image.open(io.BytesIO(content), formats=["HEIF"])


def _to_rgb(image: Image.Image) -> Image.Image:
    """Scales deep pixels to 8 bits, and puts transparency on white."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        if image.mode == "I":  # how Pillow holds 16-bit PGM files
            values = _within(values, 65535).astype(np.uint16)
        image = Image.fromarray(_to_8_bits(values))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def as_file(image: Any) -> bytes:
    """A PIL image, array or tensor as the bytes of a lossless file that `decode` reads."""
    if isinstance(image, Image.Image):
        image = _to_rgb(ImageOps.exif_transpose(image))
    elif hasattr(image, "detach"):
        image = image.detach().cpu()
    pixels = _to_8_bits(_channels_last(np.asarray(image)))
    if pixels.shape[2] == 4:
        return as_file(Image.fromarray(pixels))
    return raw_header(pixels.shape) + pixels.tobytes()


@cache
def raw_header(shape: tuple[int, ...]) -> bytes:
    """Makes a PGM or PPM file of the bytes of uint8 (H, W, 1 or 3)."""
    height, width, channels = shape
    return b"P%d %d %d 255\n" % (5 if channels == 1 else 6, width, height)


def raw_pixels(file: np.ndarray) -> np.ndarray | None:
    """The pixels within the bytes of a file that `as_file` wrote; None for any other file."""
    if found := RAW_HEADER.match(file.data):
        shape = (int(found[3]), int(found[2]), 1 if found[1] == b"5" else 3)
        if len(file) - found.end() == math.prod(shape):
            return file[found.end() :].reshape(shape)
    return None


def as_arrays(images: Any) -> np.ndarray | None:
    """(N, H, W, 1 or 3) without a copy, if `images` is one array that needs no conversion."""
    if hasattr(images, "detach"):
        images = images.detach().cpu().numpy() if str(images.dtype) == "torch.uint8" else None
    if not isinstance(images, np.ndarray) or images.dtype != np.uint8 or not images.size:
        return None
    if images.ndim == 3:
        return images[..., None]
    return images if images.ndim == 4 and images.shape[3] in (1, 3) else None


def _channels_last(pixels: np.ndarray) -> np.ndarray:
    if pixels.size:
        if pixels.ndim == 2:
            return pixels[:, :, None]
        if pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4):
            return pixels
        if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4):
            return pixels.transpose(1, 2, 0)
    raise CambiumError(
        f"an image has shape (H, W), (H, W, C) or (C, H, W) with 1, 3 or 4 channels, "
        f"not {pixels.shape}"
    )


def _to_8_bits(values: np.ndarray) -> np.ndarray:
    kind = values.dtype.kind
    if values.dtype == np.uint8:
        return values
    if kind == "u" and values.itemsize == 2:
        return ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if kind in "iu":
        return _within(values, 255).astype(np.uint8)
    if kind in "fb":
        return np.rint(_within(values, 1).astype(np.float32) * 255).astype(np.uint8)
    raise CambiumError(f"pixels must be numbers, not {values.dtype}")


def _within(values: np.ndarray, top: int) -> np.ndarray:
    low, high = values.min(), values.max()
    if not (low >= -1e-3 and high <= top + 1e-3):  # interpolation may overshoot by a rounding
        raise CambiumError(
            f"{values.dtype} pixels must lie in 0..{top}, but span {low:g}..{high:g}; "
            "give images without normalisation, as uint8 in 0..255 or floats in 0..1"
        )
    return values
