"""DualPrompt: general prefixes in the first blocks, and an expert's in the next.

Wang et al., "DualPrompt: Complementary Prompting for Rehearsal-free Continual Learning", arXiv
2204.04799. Unlike in PILOT, every image gets its own expert's keys and values as a pair, and
only experts that have been trained can be chosen.
"""

from functools import partial

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.engine.trainer import Trainer
from cambium.methods.base.prompt import PoolMethod
from cambium.methods.base.registry import register
from cambium.methods.base.tuning import AS_PUBLISHED
from cambium.nets.insertions import BlockInsertions, Insertions
from cambium.parts.prompts import prompt_parameter


@register("dualprompt")
class DualPrompt(PoolMethod):
    """Prefixes for a frozen ViT: some for all images, and an expert's for each stage."""

    class Settings(PoolMethod.Settings):
        batch_size: PositiveInt = 24
        top_k: PositiveInt = 1
        stage_slots: bool = True
        inherit_prompts: bool = True
        general_length: PositiveInt = 5
        """Keys, and values, in a general prefix."""
        general_blocks: tuple[NonNegativeInt, ...] = (0, 1)
        """The blocks with a general prefix."""
        expert_blocks: tuple[NonNegativeInt, ...] = (2, 3, 4)
        """The blocks with an expert's prefix; one in both lists gets the general prefix."""

    from_scratch = AS_PUBLISHED | {"lr": 1e-3}
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        width = engine.backbone.width
        super().__init__(settings, engine, (len(settings.expert_blocks), 2, settings.length, width))
        shape = (len(settings.general_blocks), 2, 1, settings.general_length, width)
        self.general = prompt_parameter(shape, settings.start)

    def learn(self, stage: Stage) -> None:
        # The stage's expert starts from the previous one.
        self.inherit_slots(stage)
        self.start_rows(stage)
        # All images train that expert and the general prefixes, and draw the expert's key.
        loss = partial(self.pool_loss, stage.present)
        trainer = Trainer(self.engine, self, self.settings)
        trainer.fit(loss, stage.images.augmented(), prepare=self.choose_prompts)
        # A softmax over one stage's classes leaves rows that no other stage's can be compared with.
        self.start_rows(stage)

    def prompted(self, pixels: Tensor, choices: Tensor) -> Tensor:
        # (B, top_k, block, key or value, L, D) to (block, key or value, B, top_k · L, D)
        experts = self.pool(choices).permute(2, 3, 0, 1, 4, 5).flatten(3, 4)
        blocks = (*self.settings.expert_blocks, *self.settings.general_blocks)
        prefixes = {
            block: BlockInsertions(prefix=(keys, values))
            for block, (keys, values) in zip(blocks, [*experts, *self.general], strict=True)
        }
        return self.engine.backbone.net(pixels, Insertions(blocks=prefixes))
