"""The environments of an agent's tasks, and the spaces that let one agent act in them all."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from PIL import Image
from pydantic import PositiveInt

from cambium.engine import randomness
from cambium.errors import CambiumError, needs_extra, suggestion
from cambium.experiments.rl.options import RLOptions, Task
from cambium.settings import Settings

with needs_extra("Reinforcement learning", "rl"):
    import gymnasium
    from gymnasium import wrappers
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first


CARTPOLE = "CartPole-v1"
CARTPOLE_STEPS = 200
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
SPREAD = 0.2
LIMITS = (0.1, 10)
USUAL_TASKS = 8
USUAL_MAX_STEPS = 1000  # for an environment that sets no limit, whose test might never end
Env = gymnasium.Env[Any, Any]
FRAMES = 4
FRAME_SIDE = 64
LEAST_SIDE = 36  # for the convolutions of Mnih et al., 2015


def make_env(task: Task) -> Env:
    """Return a new environment of the task, with its attributes set."""
    arguments = task.arguments | ({"render_mode": "rgb_array"} if task.pixels else {})
    try:
        if callable(task.env):
            env = task.env(**arguments)
        else:
            env = gymnasium.make(task.env, task.max_steps, disable_env_checker=True, **arguments)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise CambiumError(f"Cannot make {task.name}: {error}") from error
    if callable(task.env) or not env.spec.max_episode_steps:
        limit = env.spec and env.spec.max_episode_steps
        env = gymnasium.wrappers.TimeLimit(env, task.max_steps or limit or USUAL_MAX_STEPS)
    bare = env.unwrapped
    for name, value in task.attributes.items():
        _numeric_attribute(bare, name, task.name)
        setattr(bare, name, value)
    if hasattr(bare, "polemass_length"):  # CartPole derives these once, in its constructor
        bare.total_mass = bare.masspole + bare.masscart
        bare.polemass_length = bare.masspole * bare.length
    return env


def task_sequence(options: RLOptions) -> list[Task]:
    """Return the tasks of a run, in order."""
    if options.vary:
        count = options.stages or USUAL_TASKS
        tasks = varied(options.vary, options.attributes, count, options.seed)
    else:
        tasks = list(options.tasks or cartpole_schedule())
    return [task.replace(pixels=True) if options.pixels else task for task in tasks]


def cartpole_schedule() -> list[Task]:
    """Return the challenge's eight CartPole tasks."""
    rows = (dict(zip(VARIED["CartPole"], row, strict=True)) for row in SEQUOIA)
    return [Task(env=CARTPOLE, attributes=row, max_steps=CARTPOLE_STEPS) for row in rows]


def varied(first: Task, names: tuple[str, ...], count: int, seed: int) -> list[Task]:
    """Return the task, then copies with each attribute times N(1, 0.2²), within 0.1 and 10."""
    names = names or VARIED.get(first.name.partition("-v")[0], ())
    if not names:
        raise CambiumError(
            f"Name the attributes of {first.name} to vary, with --attribute "
            "(in Python, attributes=)."
        )
    with make_env(first) as env:
        usual = np.array([_numeric_attribute(env.unwrapped, name, first.name) for name in names])
    factors = randomness.generator(seed, "schedule").normal(1, SPREAD, (count - 1, len(names)))
    rows = (dict(zip(names, row.tolist(), strict=True)) for row in usual * factors.clip(*LIMITS))
    return [first, *(first.replace(attributes=first.attributes | row) for row in rows)]


def _numeric_attribute(env: Any, name: str, title: str) -> float:
    if not isinstance(value := getattr(env, name, None), int | float | np.number):
        raise CambiumError(f"{title} has no number called {name!r}.{suggestion(name, dir(env))}")
    return float(value)


class Spaces(Settings):
    """The observations and actions of an agent, large enough for each of its tasks."""

    observation: tuple[PositiveInt, ...]
    """(values,), padded with zeros for a task that has fewer; or (channels, height, width)."""
    actions: PositiveInt
    """Choices, counted round for a task that has fewer; or continuous values in -1..1."""
    continuous: bool

    @classmethod
    def of(cls, tasks: Sequence[Task]) -> Self:
        """Return the smallest spaces that serve all these tasks."""
        per_task = []
        for task in tasks:
            with _observing_env(task) as env:
                per_task.append(cls._needed_by(env, task))
        shared = per_task[0].replace(
            observation=max(needed.observation for needed in per_task),
            actions=max(needed.actions for needed in per_task),
        )
        for needed, task in zip(per_task, tasks, strict=True):
            shared._require_room(needed, task)
        return shared

    @property
    def pixels(self) -> bool:
        return len(self.observation) == 3

    @property
    def observation_space(self) -> Box:
        if self.pixels:
            return Box(0, 255, self.observation, np.uint8)
        return Box(-np.inf, np.inf, self.observation, np.float32)

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        return (
            Box(-1, 1, (self.actions,), np.float32) if self.continuous else Discrete(self.actions)
        )

    def environment(self, task: Task) -> Env:
        """Return the task's environment, wrapped to have these spaces."""
        env = _observing_env(task)
        needed = self._needed_by(env, task)
        choices = env.action_space
        self._require_room(needed, task)
        if not self.pixels:
            offset = np.zeros(self.observation, np.float32)
            offset[: len(task.offset)] = task.offset

            def padded(observation: np.ndarray) -> np.ndarray:
                values = offset.copy()
                values[: len(observation)] += observation
                return values

            env = wrappers.TransformObservation(env, padded, self.observation_space)
        if isinstance(choices, Box):
            middle, half = (choices.high + choices.low) / 2, (choices.high - choices.low) / 2
            return wrappers.TransformAction(
                env, lambda a: middle + half * a[: needed.actions], self.action_space
            )
        assert isinstance(choices, Discrete)
        first = int(choices.start)
        return wrappers.TransformAction(
            env, lambda a: first + int(a) % needed.actions, self.action_space
        )

    @classmethod
    def _needed_by(cls, env: Env, task: Task) -> Self:
        """Return the spaces that one task needs."""
        shape = env.observation_space.shape or ()
        choices = env.action_space
        if len(shape) == 3 and min(shape[1:]) < LEAST_SIDE:
            raise CambiumError(f"The images of {task.name} are smaller than {LEAST_SIDE} pixels.")
        if len(task.offset) > (shape[0] if len(shape) == 1 else 0):
            raise CambiumError(f"The offset of {task.name} has more values than its observations.")
        if isinstance(choices, Discrete):
            return cls(observation=shape, actions=int(choices.n), continuous=False)
        if isinstance(choices, Box) and len(choices.shape) == 1 and choices.is_bounded():
            return cls(observation=shape, actions=choices.shape[0], continuous=True)
        raise CambiumError(
            f"{task.name} has the actions {choices}: not choices, nor a bounded vector."
        )

    def _require_room(self, needed: "Spaces", task: Task) -> None:
        observable = (
            needed.observation == self.observation
            if needed.pixels or self.pixels
            else needed.observation <= self.observation
        )
        if not observable or needed.continuous != self.continuous or needed.actions > self.actions:
            raise CambiumError(
                f"One agent cannot serve both {task.name} ({needed}) and the others ({self})."
            )


def _observing_env(task: Task) -> Env:
    """Return an environment whose observations are a vector, or bytes with the channels first."""
    env = make_env(task)
    if task.pixels:

        def frame(_: Any, source: Env = env) -> np.ndarray:
            image = Image.fromarray(np.asarray(source.render())).convert("L")
            return np.asarray(image.resize((FRAME_SIDE, FRAME_SIDE), Image.Resampling.BOX))

        env = wrappers.TransformObservation(env, frame, Box(0, 255, (FRAME_SIDE,) * 2, np.uint8))
        return wrappers.FrameStackObservation(env, FRAMES)
    space = env.observation_space
    if isinstance(space, Box) and is_image_space(space):
        if is_image_space_channels_first(space):
            return env
        turned = Box(0, 255, (space.shape[2], *space.shape[:2]), np.uint8)
        return wrappers.TransformObservation(env, lambda image: image.transpose(2, 0, 1), turned)
    return (
        env
        if isinstance(space, Box) and len(space.shape) == 1
        else wrappers.FlattenObservation(env)
    )
