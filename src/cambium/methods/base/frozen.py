"""The methods that are an encoder and a head, and those that first adapt the encoder."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.core import Engine
from cambium.heads.base import Head, Mergeable, Removable
from cambium.methods.base.method import Inputs, Method, Need, Offer, Scores
from cambium.parts.first_stage import FirstStage, Tapped, Taps, build_adaptation, train_adaptation
from cambium.settings import Settings


class FrozenMethod(Method):
    """A `Head` on the features of the untouched backbone.

    Whatever the head can do, such as merging, removing or learning from a stream, the method's
    models can do. Its `Settings` are the head's, unless it declares its own.

    Args:
        settings: An instance of the class's `Settings`.
        engine: What it works with.

    Example:
        ```python
        @cambium.register("my-means")
        class MyMeans(cambium.FrozenMethod):
            head_class = MyHead
        ```
    """

    head_class: ClassVar[type[Head]]
    trains_encoder = False

    def __init_subclass__(cls) -> None:
        """Declare the settings, the needs and the offers that follow from the head."""
        super().__init_subclass__()
        if "head_class" not in vars(cls):
            return
        if cls.Settings is Method.Settings:
            cls.Settings = cls.head_class.Settings  # type: ignore[assignment,misc]
        if not cls.head_class.learns_from_streams:
            cls.needs = cls.needs | {"boundaries"}
        adaptation = cls.Settings.model_fields.get("adaptation")
        if adaptation is None or adaptation.default == "none":
            abilities: dict[Offer, bool] = {
                "order-independence": "boundaries" not in cls.needs,
                "merging": issubclass(cls.head_class, Mergeable),
                "exact-removal": issubclass(cls.head_class, Removable),
            }
            cls.offers = cls.offers | {offer for offer, holds in abilities.items() if holds}

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.head = self.build_head(self.build_encoder())

    def build_encoder(self) -> int:
        """Create whatever `encoders` returns, and return the length of their features."""
        return self.engine.backbone.width

    def build_head(self, width: int) -> Head:
        """Return the head, for features of this length."""
        return self.head_class(width, self.settings)

    @property
    def feature_head(self) -> Head:
        return self.head

    def grow(self, layout: Layout) -> None:
        self.head.grow(layout.total)

    def learn(self, stage: Stage) -> None:
        self.head.add(self.encode(stage.images), stage.images.labels)

    def encode(self, images: ImageSet) -> Tensor:
        """Return the features. Where a ledger may keep them, they are rounded as it would."""
        features = super().encode(images)
        return features if self.trains_encoder else features.to(self.head.feature_dtype)

    def forward(self, inputs: Inputs) -> Scores:
        features = list(inputs.values())
        return {"head": self.head(torch.cat(features, 1) if len(features) > 1 else features[0])}


class AdaptedMethod(FrozenMethod):
    """A `FrozenMethod` that trains its encoder in the first stage, and freezes it from then on.

    The setting `adaptation` chooses what is trained. With `none` it merges and removes as its
    head allows, but still takes whole stages rather than streams.

    Args:
        settings: An instance of the class's `Settings`.
        engine: What it works with.

    Example:
        ```python
        @cambium.register("my-adapted-means")
        class MyAdaptedMeans(cambium.AdaptedMethod):
            class Settings(cambium.AdaptedMethod.Settings, MyHead.Settings):
                epochs: int = 2

            head_class = MyHead
        ```
    """

    class Settings(Taps, FirstStage, Method.Settings):
        with_pretrained: bool = False
        """The untouched backbone's features too, beside the adapted ones."""

    needs = frozenset[Need]({"boundaries"})
    settings: Settings

    def build_encoder(self) -> int:
        backbone = self.engine.backbone
        self.adapted = build_adaptation(backbone, self.settings)
        self.trains_encoder = self.adapted is not None
        untouched = self.settings.encoder(backbone)
        self._encoders: dict[str, EncoderSpec] = {}
        if self.settings.with_pretrained or self.adapted is None:
            self._encoders["pretrained"] = untouched
        if self.adapted is not None:
            self._encoders["adapted"] = Tapped(self.adapted, untouched)
        return self.settings.feature_width(backbone) * len(self._encoders)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        return self._encoders

    def learn(self, stage: Stage) -> None:
        self.adapt(stage)
        super().learn(stage)

    def adapt(self, stage: Stage) -> None:
        """Train the encoder, if this is the first stage."""
        if stage.index == 0 and self.adapted is not None:
            train_adaptation(self.engine, self.adapted, self.settings, stage)
