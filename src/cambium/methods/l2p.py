"""L2P: prompts from a pool are put in front of the patches of a frozen ViT.

Wang et al., "Learning to Prompt for Continual Learning", arXiv 2112.08654. As in PILOT, without
the paper's penalty on prompts that are chosen often.
"""

from functools import partial
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.engine.trainer import Trainer
from cambium.methods.base.prompt import PoolMethod
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import AS_PUBLISHED
from cambium.nets.insertions import Insertions


@register("l2p")
class L2P(PoolMethod):
    """Each image chooses prompt tokens for a frozen ViT from a shared pool."""

    class Settings(PoolMethod.Settings):
        batch_size: PositiveInt = 16
        readout: Literal["prompts", "class", "class+prompts", "patches"] = "class"
        """The output tokens whose mean the head reads."""

    from_scratch = AS_PUBLISHED | {"lr": 0.001875, "readout": "prompts"}
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine, shape=(settings.length, engine.backbone.width))

    def learn(self, stage: Stage) -> None:
        self.inherit_slots(stage)
        self.start_rows(stage)
        # Each image trains the prompts whose keys are nearest to its query, and draws those keys.
        loss = partial(self.pool_loss, stage.present)
        trainer = Trainer(self.engine, self, self.settings)
        trainer.fit(loss, stage.images.augmented(), prepare=self.choose_prompts)
        # A softmax over one stage's classes leaves rows that no other stage's can be compared with.
        self.start_rows(stage)

    def prompted(self, pixels: Tensor, choices: Tensor) -> Tensor:
        net = self.engine.backbone.net
        tokens = self.pool(choices).flatten(1, 2)
        if net.model.pos_embed is not None and not net.model.no_embed_class:
            tokens = tokens + net.model.pos_embed[:, :1]  # the class token's position
        return net(pixels, Insertions(prompts=tokens), readout=self.settings.readout)
