"""What is kept of PPO's run: its episodes, the method's losses and a sample of observations."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch import Tensor

from cambium.parts.reservoir import Reservoir


class Watcher(BaseCallback):
    def __init__(
        self, sample_size: int, rng: np.random.Generator, advance: Callable[[int], None]
    ) -> None:
        super().__init__()
        self.sample, self.rng, self.advance = Reservoir(sample_size), rng, advance
        self.episodes: list[tuple[int, float]] = []
        self.losses: dict[str, list[float]] = defaultdict(list)
        self._terms: dict[str, list[Tensor]] = defaultdict(list)

    def note(self, terms: Mapping[str, Tensor]) -> None:
        for name, value in terms.items():
            self._terms[name].append(value)

    def _on_step(self) -> bool:
        for row in np.flatnonzero(self.locals["dones"]):
            self.episodes.append(
                (self.num_timesteps, float(self.locals["infos"][row]["episode"]["r"]))
            )
        return True

    def _on_rollout_end(self) -> None:
        observations = torch.from_numpy(self.locals["rollout_buffer"].observations).flatten(0, 1)
        if self.sample.capacity:
            self.sample.offer(self.rng, observations=observations)
        self.advance(len(observations))

    def _on_rollout_start(self) -> None:
        for name, values in self._terms.items():
            self.losses[name].append(float(torch.stack(values).mean()))
        self._terms.clear()

    _on_training_end = _on_rollout_start
