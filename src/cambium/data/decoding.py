"""The one decoder: whatever an image is stored as, it comes out as upright 8-bit sRGB."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, Self

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from cambium.data import bit_depth
from cambium.data.bit_depth import FULL_RANGE, PixelRange
from cambium.errors import CambiumError, needs_extra

VERSION = 2  # part of every cache key: raise it when decoded pixels change

# A file's content decides its format. The list keeps out those that Pillow hands to other programs.
IMAGE_FORMATS = ("PNG", "PPM", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "JPEG2000", "AVIF")
EXTENSIONS = frozenset(
    {"png", "ppm", "pgm", "pbm", "pnm", "jpg", "jpeg", "jpe", "jfif", "mpo", "bmp", "gif", "webp"}
    | {"tif", "tiff", "jp2", "avif", "heic", "heif", "hif"}
)
HEIF_START = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1)", re.DOTALL)
RAW_HEADER = re.compile(rb"P([56])\s([1-9]\d{0,5})\s([1-9]\d{0,5})\s(255|65535)\n")
APPLIED_METADATA = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp", "icc_profile")
UPRIGHTING = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Phones take 200 megapixels. Pillow warns above its setting and refuses twice as many, in all its
# decoders, for the whole process. A program that has chosen its own setting keeps it.
MOST_PIXELS = 210_000_000
PILLOWS_SETTING = 2**30 // 4 // 3
if Image.MAX_IMAGE_PIXELS == PILLOWS_SETTING:
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

ROUNDING = 2  # the levels by which one maker's sRGB profile may differ from another's


@dataclass(frozen=True)
class Photo:
    """An upright image with all that decides how it looks, and without its other metadata."""

    image: Image.Image
    """Eight bits a channel, in any of Pillow's modes; of a 16-bit image, scaled from 0..65535."""
    deep: np.ndarray | None = None
    """uint16 (H, W, 1 or 3), if the image has 16 bits a channel."""
    profile: bytes | None = None
    """Its colour profile, unless that is sRGB."""

    @classmethod
    def read(cls, content: bytes, least_side: int | None = None) -> Self:
        """Decode a file; a JPEG at the smallest scale that leaves both sides `least_side` long."""
        with _failures_explained(content):
            image = open_image(content)
            if image.format == "PPM" and image.mode == "RGB":
                pixels = raw_pixels(np.frombuffer(content, np.uint8))
                if pixels is not None:
                    return cls.of_array(pixels)
            if least_side and isinstance(image, JpegImageFile):  # for HEIC it is the thumbnail
                image.draft(None, (least_side, least_side))
            if not bit_depth.has_deep_colour(image):
                return cls.of_image(image)
            deep = bit_depth.deep_colours(image, partial(open_image, content))
            if (turn := UPRIGHTING.get(orientation(image))) is not None:
                planes = [Image.fromarray(deep[..., c]).transpose(turn) for c in range(3)]
                deep = np.dstack(list(map(np.asarray, planes)))
            return replace(cls.of_image(image), deep=deep)

    @classmethod
    def of_image(cls, image: Image.Image) -> Self:
        image.load()  # this turns a TIFF upright
        profile = effective_profile(image)
        if (turn := UPRIGHTING.get(orientation(image))) is not None:
            image = image.transpose(turn)
        if image.mode.startswith("I"):  # Pillow holds 16-bit PGM files in 32 bits
            values = _within(np.asarray(image), 65535).astype(np.uint16)
            return replace(cls.of_array(values), profile=profile)
        if image.mode == "F":
            return cls.of_array(np.asarray(image))
        return cls(image, None, profile)

    @classmethod
    def of_array(cls, values: np.ndarray) -> Self:
        values = _channels_last(values)
        if not _is_16_bits(values):
            return cls(_as_image(_scaled_to_bytes(values)))
        deep = values.astype(np.uint16)
        return cls(_as_image(bit_depth.to_8_bits(deep, FULL_RANGE)), deep[..., :3])

    def crop(self, box: tuple[int, int, int, int]) -> Self:
        """Return the part from left, top to right, bottom, which must lie within the image."""
        left, top, right, bottom = box
        deep = None if self.deep is None else self.deep[top:bottom, left:right]
        return replace(self, image=self.image.crop(box), deep=deep)

    def rgb(
        self, pixel_range: PixelRange | None = None, colour_profiles: bool = True
    ) -> Image.Image:
        """Return the image in 8-bit RGB, with transparency on white. See `View` for the rest."""
        image = self.image
        if self.deep is not None and pixel_range != FULL_RANGE:
            image = _as_image(bit_depth.to_8_bits(self.deep, pixel_range))
            if self.image.mode == "RGBA":
                image.putalpha(self.image.getchannel("A"))
        if self.profile and colour_profiles:
            image = to_srgb(image, self.profile)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")

    def as_file(self) -> bytes:
        """Return the photo as an uncompressed file."""
        if self.deep is not None and not self._needs_8_bits():
            return raw_header(self.deep.shape, 65535) + self.deep.astype(">u2").tobytes()
        if self.profile:
            return self.saved_as("TIFF")
        image = self.rgb()
        return raw_header((image.height, image.width, 3)) + image.tobytes()

    def saved_as(self, format: str) -> bytes:
        """Return the 8-bit image as a file that holds its pixels and its profile only."""
        image = self.image
        if image.mode not in ("L", "LA", "CMYK"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        bare = Image.frombytes(image.mode, image.size, image.tobytes())
        file = io.BytesIO()
        bare.save(file, format, icc_profile=self.profile)
        return file.getvalue()

    def _needs_8_bits(self) -> bool:
        """Tell whether the photo has a profile or transparency, which 16-bit files would lose.

        Such images come from editors rather than sensors, and so use the whole range.
        """
        is_transparent = self.image.mode == "RGBA" and np.asarray(self.image)[..., 3].min() < 255
        return is_transparent or self.profile is not None


def is_image_name(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in EXTENSIONS


def decode(
    content: bytes,
    least_side: int | None = None,
    pixel_range: PixelRange | None = None,
    colour_profiles: bool = True,
) -> Image.Image:
    """Turn the bytes of a file into an upright RGB image; see `Photo.read` and `Photo.rgb`."""
    with _failures_explained(content):
        image = Photo.read(content, least_side).rgb(pixel_range, colour_profiles)
    for key in APPLIED_METADATA:  # it must not be applied a second time
        image.info.pop(key, None)
    return image


def open_image(content: bytes) -> ImageFile.ImageFile:
    """Read a file's header, and none of its pixels yet."""
    with _failures_explained(content):
        try:
            return Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
        except UnidentifiedImageError:
            if not HEIF_START.match(content):
                raise
        with needs_extra("Reading HEIC", "heic"):
            import pillow_heif

        pillow_heif.register_heif_opener()
        return Image.open(io.BytesIO(content), formats=["HEIF"])


def orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, which is 1 for an upright image and for damaged metadata."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Pillow's parser raises many types
        return 1
    return next((known for known in UPRIGHTING if known == value), 1)


def as_file(image: Any) -> bytes:
    """Return a PIL image, an array or a tensor as the bytes of a lossless file."""
    if isinstance(image, Image.Image):
        with _failures_explained(b"an image"):
            return Photo.of_image(image).as_file()
    if hasattr(image, "detach"):
        image = image.detach().cpu()
    values = _channels_last(np.asarray(image))
    if _is_16_bits(values) or values.shape[2] == 4:
        return Photo.of_array(values).as_file()
    return raw_header(values.shape) + _scaled_to_bytes(values).tobytes()


@cache
def raw_header(shape: tuple[int, ...], top: int = 255) -> bytes:
    """Return the header that makes a PGM or PPM file of the bytes of (H, W, 1 or 3) values."""
    height, width, channels = shape
    return b"P%d %d %d %d\n" % (5 if channels == 1 else 6, width, height, top)


def raw_pixels(file: np.ndarray) -> np.ndarray | None:
    """Return the pixels within the bytes of a plain PGM or PPM file, and None for any other."""
    if header := RAW_HEADER.match(file.data):
        shape = (int(header[3]), int(header[2]), 1 if header[1] == b"5" else 3)
        dtype = np.dtype(np.uint8 if header[4] == b"255" else ">u2")
        if len(file) - header.end() == math.prod(shape) * dtype.itemsize:
            return file[header.end() :].view(dtype).reshape(shape)
    return None


def as_arrays(images: Any) -> np.ndarray | None:
    """Return (N, H, W, 1 or 3) uncopied, if `images` is one array that needs no conversion."""
    if hasattr(images, "detach"):
        images = images.detach().cpu().numpy() if str(images.dtype) == "torch.uint8" else None
    if not isinstance(images, np.ndarray) or images.dtype != np.uint8 or not images.size:
        return None
    if images.ndim == 3:
        return images[..., None]
    return images if images.ndim == 4 and images.shape[3] in (1, 3) else None


@contextmanager
def _failures_explained(content: bytes) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise CambiumError(f"larger than the limit for an image, {limit} megapixels") from None
    except UnidentifiedImageError:
        raise CambiumError("not an image of a supported format" if content else "empty") from None
    except Exception as error:  # Pillow's parsers raise many types on damaged files
        raise CambiumError(str(error) or type(error).__name__) from error


def _as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _is_16_bits(values: np.ndarray) -> bool:
    return values.dtype.kind == "u" and values.itemsize == 2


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


def _scaled_to_bytes(values: np.ndarray) -> np.ndarray:
    kind = values.dtype.kind
    if values.dtype == np.uint8:
        return values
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


def effective_profile(image: Image.Image) -> bytes | None:
    """Return the image's profile, or None if applying it would change nothing.

    A profile that is damaged, or made for another colour space, is ignored as viewers ignore it.
    """
    profile = image.info.get("icc_profile")
    if isinstance(profile, bytes) and _transform(profile, _colour_space(image)):
        return profile
    return None


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert an 8-bit image from its `effective_profile`, and keep its transparency."""
    space = _colour_space(image)
    transform = _transform(profile, space)
    if transform is None:
        return image
    converted = transform.apply(image if image.mode == space else image.convert(space))
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


def _colour_space(image: Image.Image) -> str:
    if image.mode == "CMYK":
        return "CMYK"
    return "L" if Image.getmodebase(image.mode) == "L" else "RGB"


@lru_cache(32)
def _transform(profile: bytes, space: str) -> ImageCms.ImageCmsTransform | None:
    srgb = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, space, "RGB")
    except ImageCms.PyCMSError:
        return None
    levels = np.random.default_rng(0).bytes(1024 * Image.getmodebands(space))
    sample = Image.frombytes(space, (1024, 1), levels)
    change = np.asarray(transform.apply(sample), int) - np.asarray(sample.convert("RGB"))
    return transform if np.abs(change).max() > ROUNDING else None
