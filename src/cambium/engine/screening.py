"""Finding unreadable images before any learning starts."""

import contextlib
import logging

import torch

from cambium import progress
from cambium.data import decoding
from cambium.data.images import ImageSet
from cambium.data.sources import ArraySource, Source
from cambium.engine.cache import FeatureTable
from cambium.engine.loading import ahead
from cambium.errors import CambiumError, UnreadableImagesError

log = logging.getLogger(__name__)

GROUP = 16  # images per task of the thread pool
TINY_BYTES = 2**13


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
        faults: dict[Source, str] = {}
        groups = [sources[at : at + GROUP] for at in range(0, len(sources), GROUP)]
        tiny = False  # threads that decode such files spend their time waiting for the interpreter
        with contextlib.suppress(CambiumError):
            tiny = bool(sources) and len(sources[0].read()) < TINY_BYTES
        checked = map(self._check, groups) if tiny else ahead(self._check, groups, self.workers)
        with progress.bar("Checking", len(sources), self.shown) as advance:
            for passed, found in checked:
                faults |= found
                if passed:
                    self._passed.add(passed, torch.empty(len(passed), 0))
                advance(GROUP)
        self._passed.flush()
        return faults

    def _check(self, sources: list[Source]) -> tuple[list[bytes], dict[Source, str]]:
        """The images that have passed for the first time, and what is wrong with others."""
        passed, faults = [], {}
        for source in sources:
            try:
                content = None if source.known_id else source.read()
                if source.id not in self._passed:
                    source.open(1, content)
                    passed.append(source.id)
            except CambiumError as error:
                faults[source] = str(error)
        return passed, faults
