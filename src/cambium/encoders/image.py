"""The image encoder: a backbone, or a method's own net, on images under a view."""

import weakref
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial

from torch import Tensor, nn

from cambium.data import decoding
from cambium.data.images import ImageSet
from cambium.data.view import View
from cambium.encoders.base import FeatureExtractor
from cambium.encoders.cache import FeatureTable
from cambium.encoders.cache_files import key_prefix
from cambium.engine.hardware import Hardware
from cambium.engine.inference import evaluating, over_batches
from cambium.errors import CambiumError
from cambium.nets import kernels, onednn
from cambium.nets.backbone import Backbone
from cambium.nets.locating import is_users_own
from cambium.nets.net import MLP, Readout
from cambium.store import fingerprints


@dataclass(frozen=True)
class Pretrained:
    """The untouched backbone as a method's encoder. Its features are cached on disk, across runs.

    Args:
        taps: Earlier blocks of a ViT whose features come before the final ones.
        readout: What is read from the net's output; by default the pooled features.

    Example:
        ```python
        def encoders(self):
            return {"features": cambium.Pretrained(taps=(8, 10))}
        ```
    """

    taps: tuple[int, ...] = ()
    readout: Readout = "pooled"


@dataclass(frozen=True)
class WithPatches(Pretrained):
    """A ViT's features, after the mean patch token of each of some earlier blocks."""

    patch_taps: tuple[int, ...] = ()


EncoderSpec = Pretrained | nn.Module
"""What a method names as an encoder: the backbone, or a module that maps pixels to features."""

PRETRAINED = Pretrained()


def as_function(spec: EncoderSpec, backbone: Backbone) -> Callable[[Tensor], Tensor]:
    """Return the function from pixels to features that a method has named."""
    if isinstance(spec, Pretrained):
        return partial(backbone.net, **asdict(spec))
    return spec


@dataclass(frozen=True)
class ImageEncoder:
    """The `Encoder` of images under one view."""

    spec: EncoderSpec
    view: View
    backbone: Backbone
    hardware: Hardware
    workers: int

    def identity(self) -> str | None:
        """Return a key of the weights, the view and the precision. A method's net has none."""
        if not isinstance(self.spec, Pretrained):
            return None
        backbone = self.backbone.description
        return key_prefix(backbone.fingerprint) + fingerprints.of_json(
            {
                "decoder": decoding.VERSION,
                "kernels": kernels.VERSION,
                "view": self.view.identity() | {"colour_profiles": self.view.applies_profiles},
                "architecture": [backbone.architecture.name, backbone.architecture.arguments],
                "weights": backbone.fingerprint,
                "encoder": asdict(self.spec),
                "precision": [self.hardware.device.type, self.hardware.precision],
            }
        )

    def encode(self, images: ImageSet) -> Generator[tuple[slice, Tensor], None, None]:
        """Yield the features of consecutive batches, and refuse any that are not finite."""
        function = as_function(self.spec, self.backbone)
        module = self.backbone.net if isinstance(self.spec, Pretrained) else self.spec
        batches = over_batches(
            lambda pixels, _: function(pixels).float().cpu(), images, self.hardware, self.workers
        )
        with closing(batches), evaluating(module):
            for rows, features in batches:
                if not features.isfinite().all():
                    raise CambiumError(
                        f"The features of {images.sources[rows.start].name} or of an image "
                        f"after it are not finite in {self.hardware.precision}."
                    )
                yield rows, features


@dataclass(frozen=True)
class _ModuleTable:
    """A module's features, which hold while its stamp stays the same."""

    stamp: object
    tensors: list[Tensor]
    """Held, so that no new tensor can take the address of one of them."""
    table: FeatureTable


class ImageFeatures(FeatureExtractor):
    """The features of images, as `engine.features` gives them.

    The backbone's are kept on disk. A module's stay in memory until one of its tensors changes.
    """

    def __init__(
        self, backbone: Backbone, hardware: Hardware, workers: int, on_disk: bool, shown: bool
    ) -> None:
        super().__init__(on_disk and not is_users_own(backbone.name), shown)
        self.backbone = backbone
        self._encoder = partial(ImageEncoder, backbone=backbone, hardware=hardware, workers=workers)
        self._pretrained: dict[tuple[Pretrained, View], FeatureTable] = {}
        self._modules = weakref.WeakKeyDictionary[nn.Module, _ModuleTable]()

    def __call__(
        self, images: ImageSet, encoder: EncoderSpec = PRETRAINED, remember: bool = True
    ) -> Tensor:
        """Return float32 (N, ...) features on the CPU, of images under a clean view."""
        view = images.view
        if view.augmented or not len(images):
            raise ValueError("Features need at least one image, under a view without augmentation.")
        # An MLP is faster than looking an image up.
        if not (remember and self.remembers) or isinstance(encoder, MLP):
            return self.compute(self._encoder(encoder, view), images)
        tables = [(self._table(encoder, view), slice(None))]
        is_pooled = isinstance(encoder, Pretrained) and encoder.readout == "pooled"
        if is_pooled and encoder != PRETRAINED and self.on_disk:
            # A method without taps reads the last columns, and need not encode these again.
            tables.append((self._table(PRETRAINED, view), slice(-self.backbone.width, None)))
        return self.look_up(self._encoder(encoder, view), images, tables)

    def release(self, images: ImageSet) -> None:
        """Free the memory of features that will not be asked for again. The disk keeps them."""
        for table in self._pretrained.values():
            table.release(images.ids)

    def _table(self, spec: EncoderSpec, view: View) -> FeatureTable:
        if isinstance(spec, Pretrained):
            if (spec, view) not in self._pretrained:
                width = self.backbone.width if spec == PRETRAINED else None
                self._pretrained[spec, view] = self.open_table(self._encoder(spec, view), width)
            return self._pretrained[spec, view]
        tensors = [*spec.parameters(), *spec.buffers()]
        stamp = (view, [(id(tensor), onednn.tensor_version(tensor)) for tensor in tensors])
        if spec not in self._modules or self._modules[spec].stamp != stamp:
            self._modules[spec] = _ModuleTable(stamp, tensors, FeatureTable())
        return self._modules[spec].table
