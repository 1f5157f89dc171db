"""Finding re-saved copies of a photo: recompressed, resized, retagged or in another format.

Copies have nearly the same pixels once they are shrunk. A k-d tree over 4 × 4 means proposes
pairs, 16 × 16 thumbnails decide, and large images are also compared at up to 64 × 64, where a
small object on a plain background shows. All tolerances are in levels of 0..255.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
from PIL import Image

from cambium.data.bit_depth import PixelRange
from cambium.data.sources import Source
from cambium.data.view import View

SIDE, COARSE_SIDE, FINE_SIDE = 16, 4, 64
# JPEGs are decoded at a reduced scale, whose rounded size shifts the pixels. This keeps that small.
DECODED_PER_CELL = 8
NEIGHBOURS = 16
PAIRS_AT_ONCE = 4096
LUMA = np.array([0.299, 0.587, 0.114], np.float32)

# The root mean square of the thumbnails' difference in brightness is at most this share of their
# contrast, held between these bounds.
CONTRAST_SHARE, LEAST_TOLERANCE, MOST_TOLERANCE = 0.1, 1.0, 3.0
CELL_FACTOR, FINE_CELL_FACTOR = 4, 8  # a single cell may differ by so many tolerances
COLOUR_TOLERANCE = 8  # for a channel of a 4 × 4 mean; JPEG keeps colour less exactly
GROUP_SLACK = 2  # two copies of one original may be twice as far from each other as from it


def thumbnail(source: Source, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Return the whole image as uint8 (SIDE, SIDE, 3)."""
    image = source.open(_decoding(SIDE, pixel_range))
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def group_copies(
    sources: Sequence[Source], thumbnails: np.ndarray, pixel_range: PixelRange | None = None
) -> np.ndarray:
    """Return for each image the first row of its group; an image without copies has its own.

    The closest pairs are joined first. Every member must also resemble its group's anchor, so
    a series of photos that change little from one to the next does not become one group.
    """
    detail = cache(lambda row: _Detail(sources[row], pixel_range))
    anchor_of = np.arange(len(sources))
    members: dict[int, list[int]] = {}
    apart: set[tuple[int, int]] = set()
    for first, second in _similar_pairs(thumbnails):
        anchors = sorted((int(anchor_of[first]), int(anchor_of[second])))
        kept, joining = sorted(anchors, key=lambda anchor: -len(members.get(anchor, [anchor])))
        if kept == joining or (kept, joining) in apart:
            continue
        if detail(first).distance(detail(second)) > 1:
            continue
        rows = members.get(joining, [joining])
        if _resemble(rows, kept, thumbnails, detail):
            anchor_of[rows] = kept
            members.setdefault(kept, [kept]).extend(members.pop(joining, rows))
        else:
            apart.add((kept, joining))
    for rows in members.values():
        anchor_of[rows] = min(rows)
    return anchor_of


@cache
def _decoding(side: int, pixel_range: PixelRange | None) -> View:
    """Return a view that ignores colour profiles, which re-saving often just drops."""
    resize = DECODED_PER_CELL * side // 2  # a view decodes JPEGs to twice this
    return View(
        size=side, resize=resize, reduce_jpegs=True, colour_profiles=False, pixel_range=pixel_range
    )


class _Detail:
    """An image's brightness at FINE_SIDE, and how much of that resolution it really has."""

    def __init__(self, source: Source, pixel_range: PixelRange | None) -> None:
        image = source.open(_decoding(FINE_SIDE, pixel_range)).convert("L")
        self.side = min(FINE_SIDE, min(image.size) // 4)
        self.image = image.resize((FINE_SIDE, FINE_SIDE), Image.Resampling.BILINEAR)

    def distance(self, other: "_Detail") -> float:
        """Return the largest share of the tolerance in any cell, or 0 for small images."""
        side = min(self.side, other.side)
        if side <= SIDE:
            return 0
        ours, theirs = (
            np.asarray(each.image.resize((side, side), Image.Resampling.BILINEAR), np.int16)
            for each in (self, other)
        )
        return float(np.abs(ours - theirs).max() / (FINE_CELL_FACTOR * _tolerance(ours, theirs)))


def _resemble(
    rows: list[int], anchor: int, thumbnails: np.ndarray, detail: Callable[[int], _Detail]
) -> bool:
    if _distances(thumbnails[rows], thumbnails[[anchor]]).max() > GROUP_SLACK:
        return False
    return all(detail(row).distance(detail(anchor)) <= GROUP_SLACK for row in rows)


def _similar_pairs(thumbnails: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the pairs of rows whose thumbnails are within the tolerances, the closest first."""
    pairs = _candidate_pairs(thumbnails)
    distances = np.concatenate(
        [_distances(thumbnails[part[:, 0]], thumbnails[part[:, 1]]) for part in _in_parts(pairs)]
    )
    order = np.argsort(distances, kind="stable")[: np.count_nonzero(distances <= 1)]
    for first, second in pairs[order]:
        yield int(first), int(second)


def _candidate_pairs(thumbnails: np.ndarray) -> np.ndarray:
    """Pair each image with its nearest few, so that many alike images take no quadratic time."""
    from scipy.spatial import KDTree

    points = np.concatenate([_coarse(part) @ LUMA for part in _in_parts(thumbnails)])
    points = points.reshape(len(thumbnails), -1)
    reach = MOST_TOLERANCE * COARSE_SIDE  # averaging cannot raise a root mean square
    _, nearest = KDTree(points).query(points, NEIGHBOURS + 1, eps=1, distance_upper_bound=reach)
    rows, places = np.nonzero(nearest < len(points))
    pairs = np.sort(np.column_stack([rows, nearest[rows, places]]))
    return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the largest share of any tolerance that pairs of (SIDE, SIDE, 3) thumbnails use."""
    ours, theirs = first @ LUMA, second @ LUMA
    tolerance = _tolerance(ours, theirs)
    difference = np.abs(ours - theirs)
    overall = np.sqrt(np.square(difference).mean((1, 2))) / tolerance
    local = difference.max((1, 2)) / (CELL_FACTOR * tolerance)
    colour = np.abs(_coarse(first) - _coarse(second)).max((1, 2, 3)) / COLOUR_TOLERANCE
    return np.maximum.reduce([overall, local, colour])


def _tolerance(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Return the tolerance of each pair of (H, W) brightnesses. Plain images have less."""
    contrast = np.maximum(ours.std((-2, -1)), theirs.std((-2, -1)))
    return np.clip(CONTRAST_SHARE * contrast, LEAST_TOLERANCE, MOST_TOLERANCE)


def _coarse(thumbnails: np.ndarray) -> np.ndarray:
    """Return block means, as float32 (N, COARSE_SIDE, COARSE_SIDE, 3)."""
    count, cell = len(thumbnails), SIDE // COARSE_SIDE
    bands = thumbnails.reshape(count, COARSE_SIDE, cell, SIDE * 3).sum(2, dtype=np.float32)
    return bands.reshape(count, COARSE_SIDE, COARSE_SIDE, cell, 3).mean(3) / cell


def _in_parts(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(PAIRS_AT_ONCE, len(rows), PAIRS_AT_ONCE))
