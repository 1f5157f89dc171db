"""What an agent is to learn, one environment after another."""

from typing import Any, Self

import gymnasium
import numpy as np
from pydantic import Field, PositiveInt, model_validator

from cambium.engine import randomness
from cambium.errors import CambiumError, suggestion
from cambium.settings import Settings

CARTPOLE, CARTPOLE_STEPS = "CartPole-v1", 200
VARIED = {
    "CartPole": ("gravity", "masscart", "masspole", "length", "force_mag", "tau"),
    "Pendulum": ("max_speed", "max_torque", "g", "m", "l"),
    "MountainCar": ("gravity", "goal_position"),
    "Acrobot": (
        *("LINK_LENGTH_1", "LINK_LENGTH_2", "LINK_MASS_1", "LINK_MASS_2"),
        *("LINK_COM_POS_1", "LINK_COM_POS_2", "LINK_MOI"),
    ),
}
# The CartPole preset of Sequoia (Normandin et al., 2021), in the order of `VARIED`.
SEQUOIA = (
    (9.8, 1.0, 0.1, 0.5, 10.0, 0.02),
    (7.7609, 0.8908, 0.15675, 0.5217, 8.6669, 0.02206),
    (9.4010, 1.3540, 0.13351, 0.6462, 7.4586, 0.02115),
    (6.7285, 0.8575, 0.06152, 0.3829, 8.5575, 0.02308),
    (11.1505, 1.0456, 0.10900, 0.4855, 8.0272, 0.01987),
    (6.3128, 1.0381, 0.07187, 0.4513, 11.7005, 0.01405),
    (10.1332, 0.9860, 0.08510, 0.4906, 13.9340, 0.01696),
    (9.1743, 0.9514, 0.07684, 0.5607, 10.5230, 0.01609),
)
SPREAD, LIMITS = 0.2, (0.1, 10)
USUAL_MAX_STEPS = 1000  # for an environment that sets no limit, whose test might never end


class Task(Settings):
    env: Any
    """A Gymnasium id, or a function that makes an environment."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """For its constructor."""
    attributes: dict[str, float] = Field(default_factory=dict)
    """Set on the unwrapped environment."""
    max_steps: PositiveInt | None = None
    """In an episode; by default the environment's own limit."""
    offset: tuple[float, ...] = ()
    """Added to the first values of each observation."""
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

    def make(self) -> gymnasium.Env[Any, Any]:
        arguments = self.arguments | ({"render_mode": "rgb_array"} if self.pixels else {})
        try:
            if callable(self.env):
                env = self.env(**arguments)
            else:
                env = gymnasium.make(
                    self.env, self.max_steps, disable_env_checker=True, **arguments
                )
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            raise CambiumError(f"Cannot make {self.name}: {error}") from error
        if callable(self.env) or not env.spec.max_episode_steps:
            own = env.spec and env.spec.max_episode_steps
            env = gymnasium.wrappers.TimeLimit(env, self.max_steps or own or USUAL_MAX_STEPS)
        bare = env.unwrapped
        for name, value in self.attributes.items():
            _number(bare, name, self.name)
            setattr(bare, name, value)
        if hasattr(bare, "polemass_length"):  # CartPole derives these once, in its constructor
            bare.total_mass = bare.masspole + bare.masscart
            bare.polemass_length = bare.masspole * bare.length
        return env


def cartpole_schedule() -> list[Task]:
    rows = (dict(zip(VARIED["CartPole"], row, strict=True)) for row in SEQUOIA)
    return [Task(env=CARTPOLE, attributes=row, max_steps=CARTPOLE_STEPS) for row in rows]


def varied(first: Task, names: tuple[str, ...], count: int, seed: int) -> list[Task]:
    """The task itself, then each attribute times an independent N(1, 0.2²), within 0.1 and 10."""
    names = names or VARIED.get(first.name.partition("-v")[0], ())
    if not names:
        raise CambiumError(f"Name the attributes of {first.name} to vary, with --attribute.")
    with first.make() as env:
        usual = np.array([_number(env.unwrapped, name, first.name) for name in names])
    factors = randomness.generator(seed, "schedule").normal(1, SPREAD, (count - 1, len(names)))
    rows = (dict(zip(names, row.tolist(), strict=True)) for row in usual * factors.clip(*LIMITS))
    return [first, *(first.replace(attributes=first.attributes | row) for row in rows)]


def _number(env: Any, name: str, title: str) -> float:
    if not isinstance(value := getattr(env, name, None), int | float | np.number):
        raise CambiumError(f"{title} has no number called {name!r}.{suggestion(name, dir(env))}")
    return float(value)
