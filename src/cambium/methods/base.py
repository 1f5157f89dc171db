"""What every method implements and declares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn

from cambium import progress, settings
from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.engine.encoding import PRETRAINED, Encoder, as_function
from cambium.engine.loading import Batch
from cambium.engine.optimising import Training
from cambium.errors import CambiumError, UnsuitableError
from cambium.heads.base import Head
from cambium.nets import kernels

Need = Literal["vit", "stored-images", "boundaries", "plan", "new-classes"]
"""
vit            a plain ViT as the backbone
stored-images  it keeps training images in the model
boundaries     to be told where a stage ends
plan           the numbers of stages and classes in advance
new-classes    every stage brings new classes
"""
Offer = Literal["order-independence", "merging", "exact-removal", "online-scoring"]
"""`online-scoring`: within a stage it sees no label before its batch, and `scores_now` holds."""
Ability = TypeVar("Ability")
Inputs = Mapping[str, Tensor]
Scores = dict[str, Tensor]


class Method(nn.Module, ABC):
    """Its `state_dict` is all that is saved: whatever else it holds must follow from `grow`."""

    class Settings(settings.Settings):
        pass

    name: ClassVar[str]
    """Set by `register`."""
    needs: frozenset[Need] = frozenset()
    offers: ClassVar[frozenset[Offer]] = frozenset()
    preprocess: ClassVar[str] = "backbone"
    """The view that it gets unless the user asks for another."""
    from_scratch: ClassVar[Mapping[str, Any]] = {}
    """Defaults that differ for a backbone without pre-training."""
    reads_pixels: ClassVar[bool] = False
    """Whether `forward` is given `inputs["pixels"]` beside its encoders' features."""
    forgets: ClassVar[bool] = False
    """True for baselines that are not expected to keep old classes."""

    trains_encoder = True
    """Whether anything that it learns goes into what turns images into features."""

    def __init__(self, settings: Any, engine: Engine) -> None:
        super().__init__()
        self.settings, self.engine = settings, engine

    @property
    def feature_head(self) -> Head | None:
        """The head that scores the features of `encode`, if the method is an encoder and a head."""
        return None

    def head_that_is(self, ability: type[Ability]) -> Ability | None:
        """Return the head, if it has this ability and holds all that the method has learnt."""
        head = self.feature_head
        return head if isinstance(head, ability) and not self.trains_encoder else None

    def check(self, stage: Stage) -> None:
        """Raises `UnsuitableError` for a stage that cannot be learnt. Nothing has changed yet."""
        if "plan" in self.needs:
            plan = stage.plan
            if plan is None:
                raise UnsuitableError(
                    f"{self.name} must know the numbers of stages and classes in advance: "
                    "give --plan STAGES,CLASSES (in Python, plan=(stages, classes))."
                )
            if stage.index >= plan.stages or stage.total > plan.classes:
                raise UnsuitableError(
                    f"{self.name} was planned for {plan.stages} stages and {plan.classes} classes."
                )
        if "new-classes" in self.needs and not stage.new:
            raise UnsuitableError(f"{self.name} needs at least one new class in every stage.")

    @classmethod
    def require_streams(cls) -> None:
        """Raise `UnsuitableError` unless the method can learn without stage boundaries."""
        if cls.needs & {"boundaries", "new-classes"}:
            raise UnsuitableError(
                f"{cls.name} must be told where each stage ends, so it cannot learn from a stream. "
                "These can: er, er-ace, der-dark, derpp, lda, simplecil and the default method."
            )

    @abstractmethod
    def grow(self, layout: Layout) -> None:
        """Builds the structure for a stage, without data. Loading calls it again for each stage."""

    @abstractmethod
    def learn(self, stage: Stage) -> None: ...

    def encoders(self) -> Mapping[str, Encoder]:
        """What `forward` is given the features of, by name."""
        return {"features": PRETRAINED}

    def encode(self, images: ImageSet) -> Tensor:
        """The features of all `encoders` side by side, on the CPU."""
        return torch.cat([self.engine.features(images, e) for e in self.encoders().values()], 1)

    @abstractmethod
    def forward(self, inputs: Inputs) -> Scores:
        """(B, classes) by name. The first scores are the prediction; others are reported too."""

    def __call__(self, inputs: Inputs) -> Scores:
        """Run `forward`. A bare tensor is the method's only scores."""
        scores = super().__call__(inputs)
        if isinstance(scores, Tensor):
            return {"head": scores}
        if not (isinstance(scores, Mapping) and scores):
            raise CambiumError(
                f"{self.name}'s forward must return an (images, classes) tensor of scores, or a "
                "dict of them by name."
            )
        return dict(scores)

    @torch.no_grad()
    def scores_now(self, pixels: Tensor) -> Scores:
        """`forward` for one batch that is on the device already, with no cache in between."""
        with kernels.computing_in(self.engine.hardware.dtype):
            return self.from_pixels(pixels)

    def from_pixels(self, pixels: Tensor) -> Scores:
        """The encoders and `forward` as one function, which is also what an export holds."""
        backbone, encoders = self.engine.backbone, self.encoders().items()
        inputs = {name: as_function(encoder, backbone)(pixels) for name, encoder in encoders}
        return self(inputs | {"pixels": pixels} if self.reads_pixels else inputs)

    @property
    def output_count(self) -> int:
        """The number of classes that `outputs` scores, planned ones included; 0 if it has none."""
        return 0

    def outputs(self, images: ImageSet) -> Tensor:
        """The head in training as it is now, on the CPU. It changes nothing.

        Only a benchmark asks, before or in the middle of a stage, and only if there are any.
        """
        raise NotImplementedError

    def pooled_scores(self, images: ImageSet) -> Scores:
        """Scores for which test images, sorted by class, share evidence, as some papers' do.

        Only a benchmark asks for them, and reports them as extras beside the honest figure.
        """
        return {}

    def prompt_weights(self, images: ImageSet) -> Tensor | None:
        """(images, prompts) on the CPU: how much each image uses each prompt, for a report."""
        return None


class StreamMethod(Method):
    """Learns from one batch at a time, and is told nothing of where stages end."""

    class Settings(Training, Method.Settings):
        pass

    offers = frozenset[Offer]({"online-scoring"})
    settings: Settings

    @abstractmethod
    def observe(self, batch: Batch) -> None:
        """`batch` is under the clean view; `engine.batch` makes an augmented one."""

    def learn(self, stage: Stage) -> None:
        engine, images, epochs = self.engine, stage.images, self.settings.epochs
        with progress.bar("Stream", epochs * len(images), engine.progress) as advance:
            load = engine.loader(images)
            for epoch in range(epochs):
                rows = engine.shuffled(len(images), self.settings.batch_size, "stream", epoch)
                for batch in load(rows, "stream", epoch):
                    if engine.preview and not epoch:
                        engine.preview(batch.images, batch)
                    self.observe(batch)
                    advance(len(batch))
