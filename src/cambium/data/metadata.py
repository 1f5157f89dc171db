"""Removing from an image's file what tells of its owner, place, time and camera."""

import re
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image

from cambium.data.decoding import Photo, effective_profile, open_image, orientation, raw_pixels

# A marker that is followed by a length, or the end of the image. Within the compressed data, a
# byte 0xFF is followed by 0 or by a restart marker, 0xD0 to 0xD7.
JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
END_OF_IMAGE = 0xD9
START_OF_SCAN = 0xDA
FIRST_APPLICATION = 0xE0
JFIF_BYTES = 12  # up to its thumbnail
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
REDUCED_SIDE = 1024  # of a photo that is reduced; the smallest training crop keeps 224 pixels of it


def without_metadata(content: bytes) -> bytes:
    """Return a file with the same pixels, orientation and colour profile, and nothing else.

    JPEG and PNG keep their compressed data. Other formats become PNG, and are reduced if they are
    large, since a phone's HEIC photo would grow tenfold.
    """
    if raw_pixels(np.frombuffer(content, np.uint8)) is not None:
        return content
    image = open_image(content)
    keeps_profile = effective_profile(image) is not None
    if image.format in ("JPEG", "MPO"):
        return _bare_jpeg(content, _orientation_only(image), keeps_profile)
    if image.format == "PNG":
        return _bare_png(content, _orientation_only(image), keeps_profile)
    photo = Photo.read(content)
    if photo.deep is not None or photo.image.mode == "CMYK":
        return photo.as_file()
    if (factor := min(photo.image.size) // REDUCED_SIDE) > 1:
        reducible = photo.image if photo.image.mode == "L" else photo.rgb(colour_profiles=False)
        photo = Photo(reducible.reduce(factor), None, photo.profile)
    return photo.saved_as("PNG")


def _orientation_only(image: Image.Image) -> bytes:
    """Return an EXIF block with that one tag, or nothing for an upright image."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation(image)
    return b"" if orientation(image) == 1 else exif.tobytes()


def _bare_jpeg(content: bytes, exif: bytes, keeps_profile: bool) -> bytes:
    """Drop comments, application segments, and the previews and videos after the image."""
    parts = [content[:2]]
    if exif:
        parts.append(_jpeg_segment(FIRST_APPLICATION + 1, exif))
    marker = JPEG_MARKER.search(content, 2)
    while marker and (kind := marker[0][1]) != END_OF_IMAGE:
        start = marker.end()
        end = start + max(2, int.from_bytes(content[start : start + 2]))
        payload = content[start + 2 : end]
        marker = JPEG_MARKER.search(content, end)
        is_profile = payload.startswith(b"ICC_PROFILE\0")
        # JFIF's and Adobe's segments tell the decoder which colours the channels hold.
        if kind < FIRST_APPLICATION or (is_profile and keeps_profile):
            parts.append(_jpeg_segment(kind, payload))
        elif kind == FIRST_APPLICATION and payload.startswith(b"JFIF\0"):
            parts.append(_jpeg_segment(kind, payload[:JFIF_BYTES] + b"\0\0"))
        elif kind == FIRST_APPLICATION + 14 and payload.startswith(b"Adobe"):
            parts.append(_jpeg_segment(kind, payload[:12]))
        if kind == START_OF_SCAN:
            parts.append(content[end : marker.start() if marker else None])
    return b"".join([*parts, bytes([0xFF, END_OF_IMAGE])])


def _jpeg_segment(kind: int, payload: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, kind, len(payload) + 2) + payload


def _bare_png(content: bytes, exif: bytes, keeps_profile: bool) -> bytes:
    parts = [content[:8]]
    start = 8
    kind = b""
    while start < len(content) and kind != b"IEND":
        kind = content[start + 4 : start + 8]
        end = start + 12 + int.from_bytes(content[start : start + 4])  # length, kind, data, CRC
        if kind in PNG_PIXEL_CHUNKS or (kind == b"iCCP" and keeps_profile):
            parts.append(content[start:end])
        if kind == b"IHDR" and exif:
            chunk = b"eXIf" + exif.removeprefix(b"Exif\0\0")
            parts.append((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4))
        start = end
    return b"".join(parts)
