"""Boxes as examples: each is cropped from its upright photo."""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, Self

from cambium.data.decoding import Photo, open_image, orientation
from cambium.data.layouts.base import Reading
from cambium.data.sources import Source
from cambium.data.splits import Split
from cambium.errors import CambiumError
from cambium.store.documents import MIB

CACHE_BYTES = 256 * MIB
Size = tuple[float, float]


class LabelledBox(NamedTuple):
    """A labelled rectangle within a photo."""

    label: str
    left: float
    top: float
    right: float
    bottom: float
    relative: bool = False
    """Whether the corners are shares of the width and height, and not pixels."""

    @classmethod
    def around(cls, label: str, points: Sequence[float], relative: bool = False) -> Self:
        """Return the box around a polygon x1, y1, x2, y2, and so on."""
        xs, ys = points[::2], points[1::2]
        return cls(label, min(xs), min(ys), max(xs), max(ys), relative)

    def has_area(self, size: Size | None) -> bool:
        """Tell whether at least a pixel of the box lies within a photo of this size."""
        if not all(map(math.isfinite, self[1:5])):
            return False
        width, height = (1, 1) if self.relative else size or (math.inf, math.inf)
        shortest = min(
            min(self.right, width) - max(self.left, 0),
            min(self.bottom, height) - max(self.top, 0),
        )
        return shortest > 0 if self.relative else shortest >= 1


class BoxedPhoto(NamedTuple):
    """A photo with its boxes."""

    split: Split
    source: Source
    boxes: list[LabelledBox]
    size: Size | None = None
    """The width and height that the annotations state."""


def add_boxes(reading: Reading, photos: Iterable[BoxedPhoto]) -> None:
    """Add an example for each box."""
    cropper = Cropper()
    reading.noun = "box"
    degenerate = empty = 0
    for photo in photos:
        kept = [box for box in photo.boxes if box.has_area(photo.size)]
        if photo.size and len(kept) < len(photo.boxes):
            turned = [box for box in photo.boxes if box.has_area(photo.size[::-1])]
            if len(turned) > len(kept) and _is_turned(photo.source):
                kept = turned
        degenerate += len(photo.boxes) - len(kept)
        empty += not photo.boxes
        job = CropJob(photo._replace(boxes=kept))
        for index, box in enumerate(kept):
            source = Source(
                f"{photo.source.name}, box {index + 1}", partial(cropper.crop, job, index)
            )
            reading.add(photo.split, source, box.label)
    reading.leave_out(degenerate, "box", "without area")
    reading.leave_out(empty, "photo", "without boxes")


def _is_turned(source: Source) -> bool:
    """Tell whether EXIF turns a photo by a quarter, so that a stated size may be turned too."""
    try:
        return orientation(open_image(source.read())) >= 5
    except CambiumError:  # it is reported with the other unreadable images
        return False


class CropJob:
    """A photo whose boxes one thread crops while the others wait."""

    __slots__ = ("lock", "photo")

    def __init__(self, photo: BoxedPhoto) -> None:
        self.photo = photo
        self.lock = threading.Lock()


class Cropper:
    """Crops all of a photo's boxes from one decoding, and keeps the most recent crops."""

    def __init__(self) -> None:
        self._crops: OrderedDict[CropJob, list[bytes]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def crop(self, job: CropJob, index: int) -> bytes:
        """Return one of the boxes as the bytes of an image file."""
        with job.lock:
            crops = self._crops.get(job)
            if crops is None:
                crops = _crop_all(job.photo)
                self._keep(job, crops)
        if not crops[index]:
            raise CambiumError("it lies outside the photo")
        return crops[index]

    def _keep(self, job: CropJob, crops: list[bytes]) -> None:
        with self._lock:
            self._crops[job] = crops
            self._bytes += sum(map(len, crops))
            while self._bytes > CACHE_BYTES and len(self._crops) > 1:
                self._bytes -= sum(map(len, self._crops.popitem(last=False)[1]))


def _crop_all(photo: BoxedPhoto) -> list[bytes]:
    """Return each box as an image file, which is empty for a box outside the photo."""
    try:
        content = photo.source.read()
    except CambiumError as error:  # the box's own name has the photo's
        raise CambiumError(str(error).removeprefix(f"{photo.source.name}: ")) from error
    decoded = Photo.read(content)
    width, height = decoded.image.size
    crops = []
    for box in _as_shares(photo, (width, height), content):
        left = min(max(round(box.left * width), 0), width - 1)
        top = min(max(round(box.top * height), 0), height - 1)
        right = max(min(round(box.right * width), width), left + 1)
        bottom = max(min(round(box.bottom * height), height), top + 1)
        crops.append(
            decoded.crop((left, top, right, bottom)).as_file() if box.has_area(None) else b""
        )
    return crops


def _as_shares(photo: BoxedPhoto, upright: Size, content: bytes) -> list[LabelledBox]:
    """Express the boxes as shares of the upright photo.

    A stated size of the same shape means that the photos were scaled afterwards. A turned shape
    means that the tool ignored the EXIF orientation, unless the boxes only fit the upright photo.
    """
    stated = photo.size or upright
    turn = 1
    if not _same_shape(stated, upright):
        turned = (stated[1], stated[0])
        turn = orientation(open_image(content))
        if turn < 5 or not _same_shape(turned, upright):
            raise CambiumError(
                f"the photo has {upright[0]} by {upright[1]} pixels, but its boxes were drawn on "
                f"one of {stated[0]:g} by {stated[1]:g}"
            )
        if _all_fit(photo.boxes, turned) and not _all_fit(photo.boxes, stated):
            stated = turned
            turn = 1
    shares = []
    for box in photo.boxes:
        width, height = (1, 1) if box.relative else stated
        xs = [box.left / width, box.right / width]
        ys = [box.top / height, box.bottom / height]
        if turn != 1:  # 5 to 8 transpose; 6 and 7 then mirror, and 7 and 8 flip
            xs, ys = ys, xs
            xs = [1 - x for x in xs] if turn in (6, 7) else xs
            ys = [1 - y for y in ys] if turn in (7, 8) else ys
        shares.append(LabelledBox(box.label, min(xs), min(ys), max(xs), max(ys), relative=True))
    return shares


def _same_shape(first: Size, second: Size) -> bool:
    return math.isclose(first[0] * second[1], first[1] * second[0], rel_tol=0.02)


def _all_fit(boxes: list[LabelledBox], size: Size) -> bool:
    return all(box.right <= size[0] + 1 and box.bottom <= size[1] + 1 for box in boxes)
