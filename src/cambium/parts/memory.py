"""A memory of whole images. It owns their bytes, so the original files may disappear."""

from itertools import count, takewhile

import numpy as np
import torch

from cambium.data.decoding import raw_pixels
from cambium.data.images import ImageSet
from cambium.data.metadata import without_metadata
from cambium.data.sources import ArraySource, Source
from cambium.data.view import View
from cambium.engine.state import VariableState


class ImageMemory(VariableState):
    """Labelled images as files without metadata, end to end in one block for each addition."""

    def __init__(self) -> None:
        super().__init__(labels=torch.zeros(0, dtype=torch.int64))

    def __len__(self) -> int:
        return len(self.tensors["labels"])

    def add(self, images: ImageSet) -> None:
        self._add_block(_bare_files(images))
        self.tensors["labels"] = torch.cat([self.tensors["labels"], torch.tensor(images.labels)])

    def replace(self, images: ImageSet) -> None:
        files = _bare_files(images)
        for block in self._blocks():
            del self.tensors[f"bytes{block}"], self.tensors[f"ends{block}"]
        self._add_block(files)
        self.tensors["labels"] = torch.tensor(images.labels)

    def images(self, view: View) -> ImageSet:
        """Later changes to the memory do not reach the result."""
        sources: list[Source] = []
        for block in self._blocks():
            content, ends = self.tensors[f"bytes{block}"].numpy(), self.tensors[f"ends{block}"]
            for start, end in zip([0, *ends.tolist()], ends.tolist(), strict=False):
                name, file = f"stored image {len(sources)}", content[start:end]
                pixels = raw_pixels(file)
                if pixels is not None and pixels.dtype == np.uint8:
                    sources.append(ArraySource(name, pixels))
                else:
                    sources.append(Source(name, file.tobytes))
        return ImageSet(sources, self.tensors["labels"].numpy().copy(), (), view)

    def _blocks(self) -> list[int]:
        return list(takewhile(lambda block: f"ends{block}" in self.tensors, count()))

    def _add_block(self, files: list[bytes]) -> None:
        block = len(self._blocks())
        self.tensors[f"bytes{block}"], self.tensors[f"ends{block}"] = packed_files(files)


def packed_files(files: list[bytes]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the files' bytes end to end, and where each of them ends."""
    content = np.frombuffer(bytearray().join(files), np.uint8)
    return torch.from_numpy(content), torch.tensor(np.cumsum(list(map(len, files)), dtype=int))


def _bare_files(images: ImageSet) -> list[bytes]:
    return [without_metadata(source.read()) for source in images.sources]
