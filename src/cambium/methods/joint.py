"""Joint training: every image so far, at every stage. It is the reference for intransigence."""

from cambium.data.stage import Stage
from cambium.engine.core import Engine
from cambium.methods.base.finetune import NetMethod
from cambium.methods.base.registry import register
from cambium.parts.memory import ImageMemory


@register("joint")
class Joint(NetMethod):
    """Keeps all images and trains on them together: the upper baseline."""

    class Settings(NetMethod.Settings):
        restart: bool = False
        """Start each stage from the backbone's first weights, not from the previous stage's."""
        only_last: bool = False
        """Train once, in the last planned stage. Earlier stages are tested on the untrained net."""

    needs = NetMethod.needs | {"stored-images"}
    settings: Settings

    def __init__(self, settings: Settings, engine: Engine) -> None:
        super().__init__(settings, engine)
        self.memory = ImageMemory()
        if settings.only_last:
            self.needs |= {"plan"}

    def learn(self, stage: Stage) -> None:
        self.memory.add(stage.images)
        if self.settings.only_last and stage.plan and stage.index + 1 < stage.plan.stages:
            return
        images = self.memory.images(stage.images.view)
        if self.settings.restart:
            self.restart()
        if self.settings.restart or self.settings.only_last:
            self.start_rows(images, known=0)
        self.trainer(stage).fit(self.plain_loss, images.augmented())
