"""Everything that defines an agent's run."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from cambium import defaults
from cambium.experiments.rl import tasks as schedules
from cambium.experiments.rl.tasks import Task
from cambium.settings import Settings

USUAL_TASKS = 8


class Options(Settings):
    method: str = "der-dark"
    """`finetune`, `ewc` or `der-dark`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The method's."""
    ppo: dict[str, Any] = Field(default_factory=dict)
    """PPO's."""
    tasks: tuple[Task, ...] | None = Field(None, min_length=1, max_length=1000)
    """The environments in order; by default the challenge's CartPole schedule."""
    vary: Task | None = None
    """Instead, an environment whose attributes change at random from task to task."""
    attributes: tuple[str, ...] = ()
    """Those that change. The classic control environments have a default."""
    stages: int | None = Field(None, ge=1, le=1000)
    """The number of such tasks; by default 8."""
    pixels: bool = False
    """Observe every task through its rendered frames."""
    steps: PositiveInt = 20_000
    """In each task."""
    test_episodes: PositiveInt = 50
    """On each task, before the first and after each."""
    best_reward: PositiveFloat | None = None
    """Of an episode: the unit of the CL score. For CartPole it is known."""
    seed: int = Field(defaults.SEED, ge=0, lt=2**32)
    device: str = "auto"
    progress: bool = True
    plugins: tuple[Path, ...] = ()
    """Python files to import first, which register environments with Gymnasium."""
    out: Path | None = None
    overwrite: bool = False

    @model_validator(mode="after")
    def _one_schedule(self) -> Self:
        if (self.tasks and self.vary) or (not self.vary and (self.attributes or self.stages)):
            raise ValueError("give either the tasks, or one to vary with its attributes and stages")
        return self

    def schedule(self) -> list[Task]:
        if self.vary:
            found = schedules.varied(
                self.vary, self.attributes, self.stages or USUAL_TASKS, self.seed
            )
        else:
            found = list(self.tasks or schedules.cartpole_schedule())
        return [task.replace(pixels=True) if self.pixels else task for task in found]
