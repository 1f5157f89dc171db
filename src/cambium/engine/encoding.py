"""Features of images, computed once."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from cambium import progress
from cambium.data import decoding
from cambium.data.images import ImageSet
from cambium.data.view import View
from cambium.engine import distributed
from cambium.engine.cache import FeatureTable
from cambium.engine.cache_files import key_prefix
from cambium.engine.hardware import Hardware
from cambium.engine.inference import over_batches
from cambium.errors import CambiumError
from cambium.nets import kernels, onednn
from cambium.nets.backbone import Backbone
from cambium.nets.locating import is_users_own
from cambium.nets.net import MLP, Readout
from cambium.store import fingerprints


@dataclass(frozen=True)
class Pretrained:
    """The untouched backbone as an encoder. Its features are cached on disk, across runs."""

    taps: tuple[int, ...] = ()
    readout: Readout = "pooled"


@dataclass(frozen=True)
class WithPatches(Pretrained):
    """A ViT's features, after the mean patch token of each of some earlier blocks."""

    patch_taps: tuple[int, ...] = ()


Encoder = Pretrained | nn.Module
"""A module maps pixels to features, which stay in memory until one of its tensors changes."""

PRETRAINED = Pretrained()


def as_function(encoder: Encoder, backbone: Backbone) -> Callable[[Tensor], Tensor]:
    if isinstance(encoder, Pretrained):
        return partial(backbone.net, **asdict(encoder))
    return encoder


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode for the block; afterwards each submodule is as it was."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode


@dataclass(frozen=True)
class _Remembered:
    stamp: object
    tensors: list[Tensor]
    table: FeatureTable


class Features:
    """Encodes the images that no table holds yet."""

    def __init__(
        self, backbone: Backbone, hardware: Hardware, workers: int, on_disk: bool, shown: bool
    ) -> None:
        self.backbone, self.hardware, self.workers = backbone, hardware, workers
        self.on_disk, self.shown = on_disk and not is_users_own(backbone.name), shown
        self.remembers = True
        self.encoded = 0  # images that went through an encoder, as opposed to being found
        self._pretrained: dict[tuple[Pretrained, View], FeatureTable] = {}
        self._modules = weakref.WeakKeyDictionary[nn.Module, _Remembered]()

    def __call__(
        self, images: ImageSet, encoder: Encoder = PRETRAINED, remember: bool = True
    ) -> Tensor:
        """float32 (N, ...) on the CPU, under the clean view."""
        if images.view.augmented or not len(images):
            raise ValueError("Features need at least one image, under a view without augmentation.")
        # An MLP is faster than looking an image up.
        if not (remember and self.remembers) or isinstance(encoder, MLP):
            return self._encode(images, encoder, None)
        ids, table = images.ids, self._table(encoder, images.view)
        parts = table.find(ids)
        found = np.zeros(len(ids), bool)
        for positions, _ in parts:
            found[positions] = True
        found = np.all(distributed.gathered(found), 0)  # all processes must encode the same images
        copies: dict[bytes, list[int]] = {}
        for position in np.flatnonzero(~found).tolist():
            copies.setdefault(ids[position], []).append(position)
        if len(copies) == len(ids):
            return self._encode(images, encoder, table)
        if copies:
            missing = images.subset([positions[0] for positions in copies.values()])
            encoded = self._encode(missing, encoder, table)
            counts = torch.tensor([len(positions) for positions in copies.values()])
            parts.append((list(chain(*copies.values())), encoded.repeat_interleave(counts, 0)))
        features = torch.empty(len(ids), *parts[0][1].shape[1:])
        for positions, rows in parts:
            features[torch.from_numpy(np.array(positions))] = rows
        return features

    def release(self, images: ImageSet) -> None:
        """Frees the memory of features that will not be asked for again. The disk keeps them."""
        for table in self._pretrained.values():
            table.release(images.ids)

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """For images that will not come again: the tables would grow with an endless stream."""
        self.remembers, self.shown, shown = False, False, self.shown
        try:
            yield
        finally:
            self.remembers, self.shown = True, shown

    def _encode(self, images: ImageSet, encoder: Encoder, table: FeatureTable | None) -> Tensor:
        function = as_function(encoder, self.backbone)
        module = self.backbone.net if isinstance(encoder, Pretrained) else encoder
        batches = over_batches(
            lambda pixels, _: function(pixels).float().cpu(), images, self.hardware, self.workers
        )
        ids, result = images.ids if table else [], torch.empty(0)
        tables = [(table, slice(None))] if table else []
        pooled = isinstance(encoder, Pretrained) and encoder.readout == "pooled"
        if table and pooled and encoder != PRETRAINED and self.on_disk:
            # A method without taps reads the last columns, and need not encode these again.
            tables.append((self._table(PRETRAINED, images.view), slice(-self.backbone.width, None)))
        with (
            closing(batches),  # a traceback that is kept must not keep the threads limited
            evaluating(module),
            progress.bar("Encoding", len(images), self.shown) as advance,
        ):
            try:
                for rows, features in batches:
                    if not features.isfinite().all():
                        raise CambiumError(
                            f"The features of {images.sources[rows.start].name} or of an image "
                            f"after it are not finite in {self.hardware.precision}."
                        )
                    # One block for all: small survivors would pin the freed activations' pages.
                    if rows.start == 0:
                        result = torch.empty(len(images), *features.shape[1:])
                    result[rows] = features
                    for each, columns in tables:
                        each.add(ids[rows], result[rows, columns])
                    self.encoded += len(features)
                    advance(len(features))
            finally:
                for each, _ in tables:
                    each.flush()  # an interrupted run keeps its work
        return result

    def _table(self, encoder: Encoder, view: View) -> FeatureTable:
        if isinstance(encoder, Pretrained):
            if (encoder, view) not in self._pretrained:
                key = self._key(encoder, view) if self.on_disk else None
                width = self.backbone.width if encoder == PRETRAINED else None
                self._pretrained[encoder, view] = FeatureTable(key, width)
            return self._pretrained[encoder, view]
        # The entry holds the tensors, so that no new tensor can take the place of one of them.
        tensors = [*encoder.parameters(), *encoder.buffers()]
        stamp = (view, [(id(tensor), onednn.stamp(tensor)) for tensor in tensors])
        if encoder not in self._modules or self._modules[encoder].stamp != stamp:
            self._modules[encoder] = _Remembered(stamp, tensors, FeatureTable())
        return self._modules[encoder].table

    def _key(self, encoder: Pretrained, view: View) -> str:
        backbone = self.backbone.description
        return key_prefix(backbone.fingerprint) + fingerprints.of_json(
            {
                "decoder": decoding.VERSION,
                "kernels": kernels.VERSION,
                "view": view.identity() | {"colour_profiles": view.applies_profiles},
                "architecture": [backbone.architecture.name, backbone.architecture.arguments],
                "weights": backbone.fingerprint,
                "encoder": asdict(encoder),
                "precision": [self.hardware.device.type, self.hardware.precision],
            }
        )
