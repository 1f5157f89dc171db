"""The base classes of all methods: what a method implements and what it declares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn

from cambium.data.images import ImageSet
from cambium.data.stage import Layout, Stage
from cambium.encoders.image import PRETRAINED, EncoderSpec, as_function
from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer
from cambium.errors import CambiumError, UnsuitableError
from cambium.heads.base import Head
from cambium.settings import Settings as BaseSettings

Need = Literal["vit", "stored-images", "boundaries", "plan", "new-classes"]
"""
vit            a plain ViT as the backbone
stored-images  it keeps training images in the model
boundaries     to be told where a stage ends
plan           the numbers of stages and classes in advance
new-classes    every stage brings new classes
"""
Offer = Literal["order-independence", "merging", "exact-removal", "online-scoring"]
"""`online-scoring`: within a stage it sees no label before its batch, and can score at any time."""
Ability = TypeVar("Ability")
Inputs = Mapping[str, Tensor]
Scores = dict[str, Tensor]
"""What `forward` returns: (images, classes) tensors by name, with the one that predicts first."""


class NamedScores(dict[str, Tensor]):
    """A method's scores as its callers get them: the ones that predict, and any others."""

    @property
    def prediction(self) -> Tensor:
        """The scores by which the model predicts, (images, classes)."""
        return next(iter(self.values()))

    @property
    def others(self) -> Scores:
        """The scores that a benchmark reports beside the prediction's."""
        return dict(list(self.items())[1:])


class Method(nn.Module, ABC):
    """A way of learning continually. A subclass implements `grow`, `learn` and `forward`.

    Its `state_dict` is all that is saved: whatever else it holds must follow from `grow`.
    A subclass with settings of its own declares `settings: Settings` after them, for type checkers.

    Args:
        settings: An instance of the class's `Settings`.
        engine: What it works with. The model replaces `self.engine` for each stage.

    Example:
        ```python
        @cambium.register("means")
        class Means(cambium.Method):
            def grow(self, layout):
                old = getattr(self, "sums", torch.zeros(0, self.engine.backbone.width))
                self.register_buffer("sums", F.pad(old, (0, 0, 0, len(layout.new))))

            def learn(self, stage):
                batch = self.engine.as_batch(self.encode(stage.images), stage.images)
                self.sums.index_add_(0, batch.labels, batch.pixels)

            def forward(self, inputs):
                return F.normalize(inputs["features"]) @ F.normalize(self.sums).T
        ```
    """

    class Settings(BaseSettings):
        pass

    settings: BaseSettings
    engine: Engine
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

    def __init__(self, settings: BaseSettings, engine: Engine) -> None:
        super().__init__()
        self.settings = settings
        self.engine = engine

    def use_engine(self, engine: Engine) -> None:
        """Take over a stage's engine, with the submodules and trainers that hold the former one."""
        former = self.engine
        for module in self.modules():
            trainers = [value for value in vars(module).values() if isinstance(value, Trainer)]
            holders: list[Any] = [module, *trainers]
            for holder in holders:
                if getattr(holder, "engine", None) is former:
                    holder.engine = engine

    @property
    def feature_head(self) -> Head | None:
        """The head that scores the features of `encode`, if the method is an encoder and a head."""
        return None

    def head_that_is(self, ability: type[Ability]) -> Ability | None:
        """Return the head, if it has this ability and holds all that the method has learnt."""
        head = self.feature_head
        return head if isinstance(head, ability) and not self.trains_encoder else None

    def check(self, stage: Stage) -> None:
        """Raise `UnsuitableError` for a stage that cannot be learnt. Nothing has changed yet."""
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

    @classmethod
    def require_online(cls, boundaries_given: bool) -> None:
        """Raise `UnsuitableError` unless each batch can be scored before the method learns it."""
        if boundaries_given and "online-scoring" in cls.offers:
            return
        if boundaries_given and "boundaries" in cls.needs:
            raise UnsuitableError(
                f"{cls.name} cannot be scored online: it does not learn batch by batch alone."
            )
        cls.require_streams()

    @abstractmethod
    def grow(self, layout: Layout) -> None:
        """Build the structure for a stage, without data. Loading calls it again for each stage."""

    @abstractmethod
    def learn(self, stage: Stage) -> None:
        """Learn the images of the stage that the method has just grown for."""

    def encoders(self) -> Mapping[str, EncoderSpec]:
        """Return the encoders whose features `forward` is given, by name."""
        return {"features": PRETRAINED}

    def encode(self, images: ImageSet) -> Tensor:
        """Return the features of all `encoders` side by side, on the CPU."""
        return torch.cat([self.engine.features(images, e) for e in self.encoders().values()], 1)

    @abstractmethod
    def forward(self, inputs: Inputs) -> Scores:
        """Return (images, classes) scores: one tensor, or several by name. The first predicts."""

    def __call__(self, inputs: Inputs) -> NamedScores:
        """Run `forward`. A bare tensor is the method's only scores."""
        scores = super().__call__(inputs)
        if isinstance(scores, Tensor):
            return NamedScores(head=scores)
        if not (isinstance(scores, Mapping) and scores):
            raise CambiumError(
                f"{self.name}'s forward must return an (images, classes) tensor of scores, or a "
                "dict of them by name."
            )
        return NamedScores(scores)

    def from_pixels(self, pixels: Tensor) -> NamedScores:
        """Run the encoders and `forward` as one function, which is also what an export holds."""
        backbone = self.engine.backbone
        inputs = {
            name: as_function(each, backbone)(pixels) for name, each in self.encoders().items()
        }
        return self(inputs | {"pixels": pixels} if self.reads_pixels else inputs)


class StreamMethod(Method):
    """A method that learns from one batch at a time, and is told nothing of where stages end.

    It implements `observe` in place of `learn`. Its settings extend `Training`, whose `epochs` and
    `batch_size` cut a whole stage into a stream.

    Args:
        settings: An instance of the class's `Settings`.
        engine: What it works with.

    Example:
        ```python
        class Online(cambium.StreamMethod):
            def __init__(self, settings, engine):
                super().__init__(settings, engine)
                self.net = engine.backbone.trainable_copy()
                self.head = LinearHead(engine.backbone.width)
                self.trainer = cambium.Trainer(engine, self, settings)

            def observe(self, batch):
                self.trainer.apply(self.trainer.gradients(self.loss, batch))

            ...  # grow, loss, encoders and forward
        ```
    """

    class Settings(Training, Method.Settings):
        pass

    offers = frozenset[Offer]({"online-scoring"})
    settings: Settings

    @abstractmethod
    def observe(self, batch: Batch) -> None:
        """Learn one batch, which is under the clean view. `engine.batch` makes an augmented one."""

    def learn(self, stage: Stage) -> None:
        for batch in Trainer(self.engine, self, self.settings, "stream").batches(stage.images):
            self.observe(batch)
