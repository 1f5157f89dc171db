"""Finding unreadable images before any learning starts."""

import logging

import numpy as np
import torch

from cambium import progress
from cambium.data import decoding
from cambium.data.images import ImageSet
from cambium.data.sources import ArraySource, Source
from cambium.engine.cache import FeatureTable
from cambium.engine.loading import ahead
from cambium.errors import CambiumError, UnreadableImagesError

log = logging.getLogger(__name__)

GROUP = 64  # images per task of the thread pool


class Screen:
    """Decodes each image once. The cache remembers those that passed, as rows of no width."""

    def __init__(self, workers: int, on_disk: bool, shown: bool) -> None:
        self.workers, self.shown = workers, shown
        self._passed = FeatureTable(f"readable-{decoding.VERSION}" if on_disk else None)

    def __call__(self, *sets: ImageSet, skip: bool = False) -> tuple[list[ImageSet], list[str]]:
        """The readable part of each set, and a line on each image left out."""
        sources = (source for images in sets for source in images.sources)
        faults = self._faults([source for source in sources if type(source) is not ArraySource])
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

    def _faults(self, sources: list[Source]) -> dict[Source, str]:
        faults, present = {}, []
        with progress.bar("Reading", len(sources), self.shown) as advance:
            for start in range(0, len(sources), GROUP):
                for source in sources[start : start + GROUP]:
                    try:
                        present.append((source, source.id))
                    except CambiumError as error:
                        faults[source] = str(error)
                advance(GROUP)
        known = np.zeros(len(present), bool)
        for positions, _ in self._passed.find([image_id for _, image_id in present]):
            known[positions] = True
        new = [present[position][0] for position in np.flatnonzero(~known)]
        groups = [new[start : start + GROUP] for start in range(0, len(new), GROUP)]
        with progress.bar("Checking", len(new), self.shown) as advance:
            for group, found in zip(groups, ahead(_decode, groups, self.workers), strict=True):
                faults |= found
                if passed := [source.id for source in group if source not in found]:
                    self._passed.add(passed, torch.empty(len(passed), 0))
                advance(len(group))
        self._passed.flush()
        return {source: faults[source] for source in sources if source in faults}


def _decode(sources: list[Source]) -> dict[Source, str]:
    faults = {}
    for source in sources:
        try:
            source.open(least_side=1)
        except CambiumError as error:
            faults[source] = str(error)
    return faults
