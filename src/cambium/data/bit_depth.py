"""Images in 16-bit files: reading all their bits, and choosing the values of black and white.

Few cameras fill such a file. One with 10 bits ends at 1,023, and a thermal one uses a narrow band
far from zero. Stretching each image by itself would erase brightness and temperature, so one range
serves all the images of a model.
"""

import re
import sys
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFile

from cambium.errors import CambiumError

PixelRange = tuple[int, int]
"""The values that become black and white."""

FULL_RANGE = (0, 65535)
BIT_DEPTHS = (8, 10, 12, 14, 16)
STRAY_SHARE = 0.001  # of an image's values at either end, which may be dead or hot pixels
MARGIN = 0.25  # of a narrow band's width on each side, for colder and warmer classes to come
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")  # Pillow's names for such data in a file


def has_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Tell whether an image that is not yet loaded has 16 bits in each colour."""
    return bool(image.tile) and all(DEEP_COLOUR.fullmatch(_raw_mode(t.args)) for t in image.tile)


def deep_colours(high: Image.Image, reopen: Callable[[], ImageFile.ImageFile]) -> np.ndarray:
    """Return uint16 (H, W, 3) for a colour image, of which Pillow has kept only the high bytes.

    Reading the file once more, in the opposite byte order, gives the low bytes.
    """
    low = reopen()
    low.tile = [tile._replace(args=_in_opposite_order(tile.args)) for tile in low.tile]
    return np.asarray(high)[..., :3].astype(np.uint16) << 8 | np.asarray(low)[..., :3]


def value_span(values: np.ndarray) -> PixelRange:
    """Return an image's lowest and highest values, leaving out a few strays."""
    cumulative = np.bincount(values.ravel()).cumsum()
    strays = int(STRAY_SHARE * values.size)
    low, high = np.searchsorted(cumulative, [strays + 1, values.size - strays])
    return int(low), int(high)


def choose_range(low: int, high: int) -> PixelRange:
    """Return the range for images whose values together span `low` to `high`.

    It is a camera's whole range if they use a third of that, and otherwise their own band.
    """
    top = _top_of_bit_depth(high)
    if 3 * (high - low) >= top or high == low:
        return 0, top
    margin = round(MARGIN * (high - low))
    return max(0, low - margin), min(top, high + margin)


def to_8_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """Scale uint16 values to uint8. Without a range, the image's own bit depth decides."""
    black, white = pixel_range or (0, _top_of_bit_depth(value_span(values)[1]))
    # A range may be chosen to clip a dark background, as in CT, but not to clip the subject.
    if (values > white).mean() > 0.5 or (values < black).mean() > 0.95:
        low, high = value_span(values)
        raise CambiumError(
            f"its 16-bit values span {low}..{high}, mostly outside the model's range of "
            f"{black}..{white}; a new model can take a wider one: --view pixel_range=[LOW,HIGH]"
        )
    levels = np.rint((np.arange(2**16) - black) * (255 / (white - black)))
    return levels.clip(0, 255).astype(np.uint8)[values]


def _top_of_bit_depth(highest: int) -> int:
    return next(2**bits - 1 for bits in BIT_DEPTHS if highest < 2**bits)


def _raw_mode(arguments: object) -> str:
    """Return the name of the pixels' layout, which PNG's decoder takes alone and TIFF's first."""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _in_opposite_order(arguments: object) -> str | tuple[object, ...]:
    layout, order = _raw_mode(arguments)[:-1], _raw_mode(arguments)[-1]
    is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
    opposite = layout + ("L" if is_big_endian else "B")
    return (opposite, *arguments[1:]) if isinstance(arguments, tuple) else opposite
