"""The options of an agent's run. `cambium rl` makes its flags from them, without Gymnasium."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from cambium import defaults
from cambium.settings import Settings


class Task(Settings):
    """An environment that an agent is to learn, and how it is changed."""

    env: Any
    """A Gymnasium id, or a function that makes an environment."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """The arguments of its constructor."""
    attributes: dict[str, float] = Field(default_factory=dict)
    """Values to set on the unwrapped environment."""
    max_steps: PositiveInt | None = None
    """The most steps in an episode; by default the environment's own limit."""
    offset: tuple[float, ...] = ()
    """Numbers to add to the first values of each observation."""
    pixels: bool = False
    """Observe the last four rendered frames, in grey at 64 pixels, instead of the state."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"env": value}

    @model_validator(mode="after")
    def _can_be_made(self) -> Self:
        if not (isinstance(self.env, str) or callable(self.env)):
            raise ValueError("an environment is given by its id, or by a function that makes it")
        return self

    @property
    def name(self) -> str:
        return self.env if isinstance(self.env, str) else getattr(self.env, "__name__", "function")


class RLOptions(Settings):
    """The options of `cambium.rl`, the keys of its recipes, and the flags of `cambium rl`."""

    method: str = "der-dark"
    """The method: finetune, ewc or der-dark."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The method's hyperparameters."""
    ppo: dict[str, Any] = Field(default_factory=dict)
    """PPO's hyperparameters."""
    tasks: tuple[Task, ...] | None = Field(None, min_length=1, max_length=1000)
    """The environments in order, one for each task; by default the challenge's eight CartPoles."""
    vary: Task | None = None
    """Instead, one environment whose attributes change at random from task to task."""
    attributes: tuple[str, ...] = ()
    """The attributes that change. The classic control environments have a default."""
    stages: int | None = Field(None, ge=1, le=1000)
    """The number of such tasks; by default 8."""
    pixels: bool = False
    """Observe every task through its rendered frames."""
    steps: PositiveInt = 20_000
    """Steps of training in each task."""
    test_episodes: PositiveInt = 50
    """Episodes in each test of a task."""
    best_reward: PositiveFloat | None = None
    """An episode's best reward, which is the unit of the CL score. For CartPole it is known."""
    seed: int = Field(defaults.SEED, ge=0, lt=2**32)
    """The seed of all randomness."""
    device: str = "auto"
    """Where to compute: auto, cpu, cuda, cuda:N or mps."""
    progress: bool = True
    """Show progress on standard error."""
    plugins: tuple[Path, ...] = ()
    """Python files to import first, which register environments with Gymnasium."""
    out: Path | None = None
    """The folder for results and the agent. The command makes one in runs/."""
    overwrite: bool = False
    """Replace another run's results in `out`, and do not resume."""

    @model_validator(mode="after")
    def _one_schedule(self) -> Self:
        if (self.tasks and self.vary) or (not self.vary and (self.attributes or self.stages)):
            raise ValueError("give either the tasks, or one to vary with its attributes and stages")
        return self
