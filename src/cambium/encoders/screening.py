"""Decoding every image once before any learning starts, to find faults and to identify it."""

import contextlib
import logging
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch

from cambium import progress
from cambium.data import decoding, photo_ids
from cambium.data.bit_depth import choose_range
from cambium.data.images import ImageSet
from cambium.data.photo_ids import FACTS, PhotoKey
from cambium.data.sources import ArraySource, Source
from cambium.data.view import View
from cambium.encoders.cache import FeatureTable
from cambium.engine.threads import prefetch_map
from cambium.errors import CambiumError, UnreadableImagesError

log = logging.getLogger(__name__)

GROUP = 16  # the most images in a task of the thread pool
TINY_BYTES = 2**13
FACTS_WIDTH = FACTS.itemsize // 4  # the cache holds rows of float32, whose bits it keeps


class ImageValidator:
    """Checks and identifies images. The cache remembers the outcome for each file."""

    def __init__(self, workers: int, on_disk: bool, shown: bool) -> None:
        self.workers = workers
        self.on_disk = on_disk
        self.shown = shown

    def check(
        self, *sets: ImageSet, skip: bool = False, quick: bool = False
    ) -> tuple[list[ImageSet], list[str]]:
        """Return the readable part of each set, and a line on each image that is left out.

        `quick` is for images that need not be identified: a JPEG is decoded at an eighth its size.
        """
        faults = self._faults([source for images in sets for source in images.sources], quick)
        lines = list(faults.values())
        if not faults:
            return list(sets), lines
        if not skip:
            raise UnreadableImagesError(lines)
        log.warning("Skipping %d unreadable images:\n  %s", len(lines), "\n  ".join(lines))
        kept = [images.subset([s not in faults for s in images.sources]) for images in sets]
        if not all(map(len, kept)):
            raise CambiumError("No readable images are left.")
        return kept, lines

    def keys(self, images: ImageSet, view: View) -> list[PhotoKey]:
        """Return the hashes by which a model with this view knows each photo."""
        of_files = iter(photo_ids.pixel_ids(self._facts_of_files(images), view))

        def pixel_id(source: Source) -> bytes:
            if not isinstance(source, ArraySource):
                return next(of_files)
            is_rgb = source.pixels.shape[2] == 3
            return source.id if is_rgb else photo_ids.id_of_array(source.pixels)

        return [PhotoKey(source.id, pixel_id(source)) for source in images.sources]

    def settled(self, view: View, images: ImageSet) -> View:
        """Return the view with those choices of decoding fixed that these images call for."""
        facts = self._facts_of_files(images)
        if view.colour_profiles is None and facts["has_profile"].any():
            view = view.replace(colour_profiles=True)
        spans = facts["span"][facts["is_deep"] > 0]
        if view.pixel_range is None and len(spans):
            view = view.replace(pixel_range=choose_range(int(spans.min()), int(spans.max())))
        return view

    @cached_property
    def _readable(self) -> FeatureTable:
        return FeatureTable(f"readable-{decoding.VERSION}" if self.on_disk else None)

    @cached_property
    def _facts(self) -> FeatureTable:
        key = f"readable-facts-{decoding.VERSION}"
        return FeatureTable(key if self.on_disk else None, FACTS_WIDTH)

    def _facts_of_files(self, images: ImageSet) -> np.ndarray:
        """Return `FACTS` for each image that is not an array."""
        sources = [source for source in images.sources if not isinstance(source, ArraySource)]
        rows = np.zeros((len(sources), FACTS_WIDTH), np.float32)
        missing = np.arange(len(sources))
        while len(missing):  # a chunk of the cache may turn out to be damaged or gone
            wanted = [sources[row] for row in missing]
            unknown = [source for source in wanted if source.known_id not in self._facts]
            if faults := self._faults(unknown, quick=False):
                raise UnreadableImagesError(list(faults.values()))
            is_missing = np.ones(len(missing), bool)
            for positions, values in self._facts.find([source.id for source in wanted]):
                rows[missing[positions]] = values.numpy()
                is_missing[positions] = False
            missing = missing[is_missing]
        return rows.view(FACTS)[:, 0]

    def _faults(self, sources: Sequence[Source], quick: bool) -> dict[Source, str]:
        """Decode the files that the cache does not know, and return what is wrong with any."""
        sources = [source for source in sources if not isinstance(source, ArraySource)]
        if not sources:
            return {}
        table = self._readable if quick else self._facts
        faults: dict[Source, str] = {}
        size = max(1, min(GROUP, len(sources) // (4 * self.workers)))
        groups = [sources[at : at + size] for at in range(0, len(sources), size)]
        tiny = False  # threads that decode such files spend their time waiting for the interpreter
        with contextlib.suppress(CambiumError):
            tiny = len(sources[0].read()) < TINY_BYTES
        check = partial(_check, table, quick)
        checked = map(check, groups) if tiny else prefetch_map(check, groups, self.workers)
        with progress.bar("Checking", len(sources), self.shown) as advance:
            for passed, failed in checked:
                faults |= failed
                if passed:
                    rows = np.frombuffer(b"".join(passed.values()), np.float32)
                    width = 0 if quick else FACTS_WIDTH
                    table.add(list(passed), torch.tensor(rows).view(len(passed), width))
                advance(size)
        table.flush()
        return faults


def _check(
    table: FeatureTable, quick: bool, sources: Sequence[Source]
) -> tuple[dict[bytes, bytes], dict[Source, str]]:
    """Return the rows of the images that are new to the table, and what is wrong with others."""
    passed, faults = {}, {}
    for source in sources:
        try:
            content = None if source.known_id else source.read()
            if source.id not in table:
                content = content or source.read()
                with source.named_in_errors():
                    passed[source.id] = (
                        _quick_check(content) if quick else photo_ids.facts_of(content)
                    )
        except CambiumError as error:
            faults[source] = str(error)
    return passed, faults


def _quick_check(content: bytes) -> bytes:
    decoding.Photo.read(content, least_side=1)
    return b""
