"""InfLoRA: each stage's low-rank update reads only directions that earlier stages hardly used.

Liang and Li, "InfLoRA: Interference-Free Low-Rank Adaptation for Continual Learning", CVPR 2024.
"""

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from cambium.data.stage import Layout, Stage
from cambium.engine.core import Engine
from cambium.engine.optimising import Optimizer, QuarterCosine, Schedule
from cambium.engine.state import VariableState
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.registry import register
from cambium.parts.heads import torch_default
from cambium.parts.lora import LoRA, token_moments


@register("inflora")
class InfLoRA(AlignedMethod):
    """Adds a low-rank update in each stage, clear of the earlier stages' inputs."""

    class Settings(AlignedMethod.Settings, QuarterCosine):
        epochs: NonNegativeInt = 20
        batch_size: PositiveInt = 128
        optimizer: Optimizer = "adam"
        lr: PositiveFloat = 5e-4
        weight_decay: NonNegativeFloat = 0.0
        schedule: Schedule = "cosine"
        lora_rank: PositiveInt = 10
        """Of each stage's update of the keys and values."""
        protected: float = Field(0.95, gt=0, le=1)
        """ε₀, the share of the inputs' energy to keep clear of. It rises to 1 over the plan."""

    needs = AlignedMethod.needs | {"vit", "plan"}
    new_rows = staticmethod(torch_default)
    settings: Settings
    net: LoRA

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        width, depth = engine.backbone.width, engine.backbone.depth
        self.net = LoRA(engine.backbone, ["kv"], min(settings.lora_rank, width))
        self.bases = VariableState(**{str(block): torch.zeros(width, 0) for block in range(depth)})
        """For each block, an orthonormal basis of the protected input directions."""

    def grow(self, layout: Layout) -> None:
        super().grow(layout)
        if layout.index:
            self.net.grow()
        self.net.stages[-1]["kv"].down.requires_grad_(False)

    def learn(self, stage: Stage) -> None:
        before = self.features_before_tuning(stage)
        with self.training_present_rows(stage):
            # A is fixed to the stage's strongest unprotected directions, and only B trains.
            down = self.net.stages[-1]["kv"].down
            for block, (vectors, _) in enumerate(self._unprotected(stage, "before")):
                down[block] = vectors[:, : down.shape[1]].T / 3**0.5
            self.trainer(stage).fit(self.local_loss(stage), stage.images.augmented())
            self._protect(stage)
        # The paper has no alignment, so these do nothing unless `align_epochs` is given.
        self.update_gaussians(stage, before)
        self.align_head(stage)

    def _protect(self, stage: Stage) -> None:
        """Extend each basis until it holds the wanted share of the energy of the stage's inputs."""
        assert stage.plan is not None
        least = self.settings.protected
        wanted = least + (1 - least) * stage.index / stage.plan.stages
        for block, (vectors, shares) in enumerate(self._unprotected(stage, "after")):
            covered = 1 - shares.sum()
            count = int((covered + shares.cumsum(0) < wanted).sum())
            if stage.index == 0:  # it stops one vector short of the share, as the authors' does
                count = max(1, count)
            elif covered < wanted:
                count += 1
            basis = torch.cat([self.bases.tensors[str(block)], vectors[:, :count]], 1)
            self.bases.tensors[str(block)] = basis[:, : len(basis)].contiguous()

    def _unprotected(self, stage: Stage, phase: str) -> list[tuple[Tensor, Tensor]]:
        """Return for each block the left singular vectors of (I - P) S, and their shares of ‖S‖².

        S is the second moment of the attention's inputs, and P projects onto the block's basis.
        """
        vit = self.engine.backbone.net
        insertions = self.net.insertions()
        moments = token_moments(self.engine, vit, insertions, ["norm1"], stage.images, phase)
        spectra = []
        for (_, block), (_, second) in moments.items():
            second = second.cpu().double()
            basis = self.bases.tensors[str(block)].double()
            rest = second - basis @ (basis.T @ second)
            squares, vectors = torch.linalg.eigh(rest @ rest.T)
            spectra.append((vectors.flip(1).float(), squares.flip(0) / second.square().sum()))
        return spectra
