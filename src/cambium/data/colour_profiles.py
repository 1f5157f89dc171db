"""Converting photos from their embedded ICC profile to sRGB, which backbones were trained on."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

ROUNDING = 2  # the levels by which one maker's sRGB profile may differ from another's


def effective_profile(image: Image.Image) -> bytes | None:
    """Returns the image's profile, or None if applying it would change nothing.

    A profile that is damaged, or made for another colour space, is ignored as viewers ignore it.
    """
    profile = image.info.get("icc_profile")
    if isinstance(profile, bytes) and _transform(profile, _colour_space(image)):
        return profile
    return None


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Converts an 8-bit image from its `effective_profile`, and keeps its transparency."""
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
