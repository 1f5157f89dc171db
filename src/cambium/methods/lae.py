"""LAE: a small module learns, a slow average of it accumulates, and the surer of them predicts.

Gao, Zhao, Sun, Xi, Zhang, Ghanem and Zhang, "A Unified Continual Learning Framework with General
Parameter-Efficient Tuning", arXiv 2303.10070.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cambium.data.stage import Stage
from cambium.encoders.image import EncoderSpec
from cambium.engine.core import Engine
from cambium.engine.optimising import Optimizer
from cambium.engine.trainer import Trainer
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.method import Inputs, Scores
from cambium.methods.base.registry import register
from cambium.nets import kernels
from cambium.nets.backbone import Backbone
from cambium.nets.insertions import BlockInsertions, Insertions
from cambium.parts.adapters import Adaptation
from cambium.parts.heads import uniform_weights
from cambium.parts.lora import LoRA
from cambium.parts.snapshots import frozen_copy


@register("lae")
class LAE(AlignedMethod):
    """Tunes prefixes throughout, and predicts by them or by their slow average."""

    class Settings(AlignedMethod.Settings):
        epochs: NonNegativeInt = 5
        batch_size: PositiveInt = 128
        optimizer: Optimizer = "adam"
        lr: PositiveFloat = 0.0028125
        weight_decay: NonNegativeFloat = 0.0
        head_epochs: NonNegativeInt = 3
        """The first so many of `epochs` train only the head, on one random view of each image."""
        module: Literal["prefix", "adapter", "lora"] = "prefix"
        """What is tuned in the attention."""
        tuned_blocks: PositiveInt = 5
        """In so many of the first blocks."""
        length: PositiveInt = 10
        """Keys and values in a prefix."""
        rank: PositiveInt = 5
        """The width inside an adapter, or the rank of an update."""
        decay: float = Field(0.9999, ge=0, le=1)
        """What the average keeps of itself in a step."""

    needs = AlignedMethod.needs | {"vit"}
    new_rows = staticmethod(uniform_weights)
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        blocks = min(settings.tuned_blocks, engine.backbone.depth)
        if settings.module == "prefix":
            self.net = CalibratedPrefixes(engine.backbone, settings.length, blocks)
        elif settings.module == "adapter":
            self.net = AttentionAdapters(engine.backbone, settings.rank, blocks)
        else:
            self.net = LoRA(engine.backbone, ["k", "v"], settings.rank, blocks=blocks)
        self.average = frozen_copy(self.net)

    def learn(self, stage: Stage) -> None:
        present = stage.present
        settings = self.settings.at(stage.index)
        head_epochs = min(settings.head_epochs, settings.epochs)
        before = self.features_before_tuning(stage)
        with self.training_present_rows(stage):
            trainer = self.trainer(stage, epochs=settings.epochs - head_epochs)
            steps = trainer.steps(self.local_loss(stage), stage.images.augmented())
            if head_epochs:  # the head goes first, alone, and hands its optimiser on
                alone = settings.replace(epochs=head_epochs, schedule="constant")
                warm_up = Trainer(self.engine, trainer.module, alone, "head", trainer.optimiser)
                head_steps = warm_up.steps(
                    lambda batch: {"ce": self.cross_entropy(batch.pixels, batch.labels, present)},
                    self.engine.augmented_features(self.net, stage.images, "head"),
                )
                steps = chain(head_steps, steps)
            for _ in steps:
                self._accumulate(1 - settings.decay)
        if stage.index == 0:
            self._accumulate(1)
        # The paper has no alignment, so these do nothing unless `align_epochs` is given.
        self.update_gaussians(stage, before)
        self.align_head(stage)

    @torch.no_grad()
    def _accumulate(self, share: float) -> None:
        """Move the slow average this far towards the module that learns."""
        for slow, fast in zip(self.average.parameters(), self.net.parameters(), strict=True):
            slow.lerp_(fast, share)

    def encoders(self) -> Mapping[str, EncoderSpec]:
        online = {"online": self.net}
        return online | {"average": self.average} if len(self.sizes) > 1 else online

    def forward(self, inputs: Inputs) -> Scores:
        return {"head": self.aligned(torch.stack(list(inputs.values()))).log_softmax(2).amax(0)}


class CalibratedPrefixes(Adaptation):
    """Keys and values whose attention weights sum to 1, however little the softmax gave them."""

    def __init__(self, backbone: Backbone, length: int, blocks: int) -> None:
        super().__init__(backbone)
        self.length = length
        self.prefixes = nn.Parameter(0.01 * torch.rand(blocks, 2, 1, length, backbone.width))
        self.scales = nn.Parameter(torch.ones(blocks, 2, 1, 1, 1))

    def insertions(self) -> Insertions:
        blocks = {
            index: BlockInsertions(prefix=(keys, values), attention=self._attend)
            for index, (keys, values) in enumerate(self.scales * self.prefixes)
        }
        return Insertions(blocks=blocks)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        weights = kernels.attention_weights(q, k)
        on_prefix = weights[..., : self.length]
        raised = on_prefix / on_prefix.sum(-1, keepdim=True).clamp(min=1e-12)
        return weights @ v + (raised - on_prefix) @ v[:, :, : self.length]


class AttentionAdapters(Adaptation):
    """s U GELU(D x) beside the attention, with a trained s; zero at the start."""

    def __init__(self, backbone: Backbone, bottleneck: int, blocks: int) -> None:
        super().__init__(backbone)
        self.blocks = nn.ModuleList()
        self.scales = nn.Parameter(torch.ones(blocks))
        for _ in range(blocks):
            down = nn.Linear(backbone.width, bottleneck)
            up = nn.Linear(bottleneck, backbone.width)
            for parameter in (down.bias, *up.parameters()):
                nn.init.zeros_(parameter)
            self.blocks.append(nn.Sequential(down, nn.GELU(), up))

    def insertions(self) -> Insertions:
        return Insertions(blocks=dict(enumerate(map(_beside_attention, self.blocks, self.scales))))


def _beside_attention(adapter: nn.Module, scale: Tensor) -> BlockInsertions:
    """Return insertions that add the adapter's output for the attention's input to its output."""
    entering = []

    def keep(x: Tensor) -> Tensor:
        entering.append(x)
        return x

    def add(y: Tensor) -> Tensor:
        return y + scale * adapter(entering.pop()[:, : y.shape[1]])

    return BlockInsertions(after={"norm1": keep, "proj": add})
