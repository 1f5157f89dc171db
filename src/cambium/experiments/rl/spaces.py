"""One shape of observations and actions, so that one agent can act in every task."""

from collections.abc import Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete
from PIL import Image
from pydantic import PositiveInt
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from cambium.errors import CambiumError
from cambium.experiments.rl.tasks import Task
from cambium.settings import Settings

Env = gymnasium.Env[Any, Any]

FRAMES, FRAME_SIDE = 4, 64
LEAST_SIDE = 36  # for the convolutions of Mnih et al., 2015


class Spaces(Settings):
    observation: tuple[PositiveInt, ...]
    """(values,), padded with zeros for a task that has fewer; or (channels, height, width)."""
    actions: PositiveInt
    """Choices, counted round for a task that has fewer; or continuous values in -1..1."""
    continuous: bool

    @classmethod
    def of(cls, tasks: Sequence[Task]) -> Self:
        each = []
        for task in tasks:
            with _observed(task) as env:
                each.append(cls._own(env, task))
        shared = each[0].replace(
            observation=max(own.observation for own in each),
            actions=max(own.actions for own in each),
        )
        for own, task in zip(each, tasks, strict=True):
            shared._require_room(own, task)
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
        """The task's, in these spaces."""
        env = _observed(task)
        own, choices = self._own(env, task), env.action_space
        self._require_room(own, task)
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
                env, lambda a: middle + half * a[: own.actions], self.action_space
            )
        assert isinstance(choices, Discrete)
        first = int(choices.start)
        return wrappers.TransformAction(
            env, lambda a: first + int(a) % own.actions, self.action_space
        )

    @classmethod
    def _own(cls, env: Env, task: Task) -> Self:
        shape, choices = env.observation_space.shape or (), env.action_space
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

    def _require_room(self, own: "Spaces", task: Task) -> None:
        seen = (
            own.observation == self.observation
            if own.pixels or self.pixels
            else own.observation <= self.observation
        )
        if not seen or own.continuous != self.continuous or own.actions > self.actions:
            raise CambiumError(
                f"One agent cannot serve both {task.name} ({own}) and the others ({self})."
            )


def _observed(task: Task) -> Env:
    """Observations are a vector, or bytes with the channels first."""
    env = task.make()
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
