"""The agent: a PPO policy that learns one task after another, acts, saves and loads."""

import json
import os
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cambium import progress
from cambium.engine import randomness
from cambium.engine.hardware import Hardware
from cambium.errors import CambiumError, needs_extra
from cambium.experiments.rl import methods
from cambium.experiments.rl.environments import Env, Spaces
from cambium.experiments.rl.options import Task
from cambium.parts.memory import Reservoir
from cambium.settings import Settings
from cambium.store.files import write_atomically

with needs_extra("Reinforcement learning", "rl"):
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor


FORMAT = 1
TEST_ENVIRONMENTS = 16


class PPOSettings(Settings):
    """PPO's hyperparameters, by Stable-Baselines3's names.

    The defaults have several environments and larger batches, which save time.
    """

    n_envs: int = Field(default=8, ge=1, le=1024)
    n_steps: int = Field(default=64, ge=2, le=2**20)
    batch_size: int = Field(default=256, ge=2)
    n_epochs: PositiveInt = 10
    learning_rate: PositiveFloat = 1e-3
    gamma: float = Field(default=0.98, ge=0, le=1)
    gae_lambda: float = Field(default=0.9, ge=0, le=1)
    clip_range: PositiveFloat = 0.2
    ent_coef: NonNegativeFloat = 0.01
    vf_coef: NonNegativeFloat = 0.5
    max_grad_norm: PositiveFloat = 0.5
    net_arch: tuple[PositiveInt, ...] | None = Field(default=None, max_length=16)
    """The hidden layers; by default two of 64, and none after the convolutions."""


class AgentDefinition(BaseModel):
    """All that is needed to rebuild an agent, apart from its tensors."""

    format: int = FORMAT
    method: str
    settings: dict[str, Any]
    ppo: PPOSettings
    spaces: Spaces
    seed: NonNegativeInt
    tasks_learnt: NonNegativeInt = 0


class Experience(BaseModel):
    """What happened while one task was learnt."""

    steps: int
    episodes: list[tuple[int, float]]
    """The step at which each ended, and its reward."""
    losses: dict[str, list[float]]
    """The method's terms, as means over the updates after each rollout."""


class Agent(nn.Module):
    """A policy with a method against forgetting.

    It is never told which task it is in. The optimiser starts afresh with each task.
    """

    def __init__(self, definition: AgentDefinition, device: str = "auto") -> None:
        super().__init__()
        self.definition = definition
        spaces = definition.spaces
        ppo = definition.ppo
        method_class = methods.agent_method(definition.method)
        self.method = method_class(
            method_class.Settings.parse(definition.settings, method_class.name)
        )
        # A GPU only slows an MLP of this size down.
        self.device = Hardware.choose(
            "cpu" if device == "auto" and not spaces.pixels else device
        ).device
        with randomness.torch_seeded(randomness.generator(definition.seed, "policy"), self.device):
            self.policy = (ActorCriticCnnPolicy if spaces.pixels else ActorCriticPolicy)(
                spaces.observation_space,
                spaces.action_space,
                lambda _: ppo.learning_rate,
                net_arch=None if ppo.net_arch is None else list(ppo.net_arch),
            )
        self.to(self.device)

    def environment(self, task: Any) -> Env:
        """Return a task's environment, with the observations and actions that `act` has."""
        return self.definition.spaces.environment(_as_task(task))

    def act(self, observation: np.ndarray) -> np.ndarray:
        """Return the likeliest action, for one observation or several."""
        return self.policy.predict(observation, deterministic=True)[0]

    def learn(self, task: Any, steps: int, shown: bool = False) -> Experience:
        """Learn a task for at least this many steps, in whole rollouts."""
        definition = self.definition
        policy = self.policy
        rng = randomness.generator(definition.seed, "learn", definition.tasks_learnt)
        options = definition.ppo.model_dump(exclude={"n_envs", "net_arch"})
        with (
            self._environments(task, definition.ppo.n_envs) as environments,
            randomness.torch_seeded(rng, self.device),
            _reproducible(),
            progress.bar(f"Task {definition.tasks_learnt + 1}", steps, shown) as advance,
        ):
            seed = int(rng.integers(2**31))
            # Given the seed, Stable-Baselines3 would also seed every GPU and change cuDNN's flags.
            for generator in randomness.torch_generators(self.device):
                generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            environments.action_space.seed(seed)
            environments.seed(seed)
            ppo = PPO(type(policy), environments, device=self.device, **options)
            ppo.set_logger(Logger(None, []))
            ppo.policy = policy
            recorder = RolloutRecorder(self.method.sample_size, rng, advance)
            policy.optimizer = policy.optimizer_class(
                policy.parameters(), **policy.optimizer_kwargs
            )
            policy.optimizer.register_step_pre_hook(
                lambda *_: recorder.note(self.method.pull(policy, rng))
            )
            try:
                ppo.learn(steps, recorder, log_interval=None)  # type: ignore[arg-type]
            except ValueError as error:
                if all(weight.isfinite().all() for weight in policy.parameters()):
                    raise
                raise CambiumError(
                    "The policy is no longer finite. Lower the learning rate."
                ) from error
            if seen := len(recorder.sample):
                observations = recorder.sample.at(torch.arange(seen))["observations"]
                self.method.consolidate(policy, observations.to(self.device), rng)
        definition.tasks_learnt += 1
        return Experience(
            steps=ppo.num_timesteps, episodes=recorder.episodes, losses=recorder.losses
        )

    def evaluate(self, task: Any, episodes: int) -> float:
        """Return the mean reward of an episode. Every test starts from the same states."""
        with self._environments(task, min(episodes, TEST_ENVIRONMENTS)) as environments:
            environments.seed(
                int(randomness.generator(self.definition.seed, "test").integers(2**31))
            )
            rewards, _ = evaluate_policy(
                self.policy, environments, episodes, return_episode_rewards=True
            )
        return float(np.mean(rewards))

    def save(self, file: str | os.PathLike[str], notes: Mapping[str, str] | None = None) -> None:
        """Write one safetensors file. It has the method's memory, so that learning can go on."""
        tensors = {
            name: t.detach().to("cpu", copy=True).contiguous()
            for name, t in self.state_dict().items()
        }
        metadata = {**(notes or {}), "agent": self.definition.model_dump_json()}
        write_atomically(Path(file), safetensors.torch.save(tensors, metadata))

    @contextmanager
    def _environments(self, task: Any, count: int) -> Iterator[VecEnv]:
        environments = VecMonitor(DummyVecEnv([partial(self.environment, _as_task(task))] * count))
        try:
            yield environments
        finally:
            environments.close()


@contextmanager
def _reproducible() -> Iterator[None]:
    """Make cuDNN deterministic, then restore its flags and Python's and NumPy's generators."""
    cudnn = torch.backends.cudnn
    flags = (cudnn.deterministic, cudnn.benchmark)
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    cudnn.deterministic = True
    cudnn.benchmark = False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = flags
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def load_agent(file: str | os.PathLike[str], device: str = "auto") -> Agent:
    """Load a saved agent. Nothing that the file names is imported or run.

    Args:
        file: A run's `agent.safetensors`, or a file that `Agent.save` wrote.
        device: Where the agent computes.

    Returns:
        The agent, which can act, be evaluated and go on learning.

    Example:
        ```python
        agent = cambium.load_agent("runs/ewc/agent.safetensors")
        print(agent.evaluate("CartPole-v1", episodes=10))
        ```
    """
    try:
        written = read_metadata(Path(file))["agent"]
        if (stored_format := json.loads(written)["format"]) > FORMAT:
            raise CambiumError(f"{file} has format {stored_format}. Upgrade Cambium.")
        agent = Agent(AgentDefinition.model_validate_json(written), device)
        agent.load_state_dict(safetensors.torch.load(Path(file).read_bytes()))
    except (ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise CambiumError(f"{file} is not an agent, or is damaged.") from error
    return agent


def read_metadata(file: Path) -> dict[str, str]:
    """Return the metadata of an agent's file, without reading its tensors."""
    if not file.is_file():
        raise CambiumError(f"There is no agent's file {file}.")
    with safetensors.safe_open(file, "np") as opened:
        return opened.metadata() or {}


def _as_task(task: Any) -> Task:
    return task if isinstance(task, Task) else Task.parse(task, "A task")


class RolloutRecorder(BaseCallback):
    """Keeps PPO's episodes, the method's losses and an even sample of the observations."""

    def __init__(
        self, sample_size: int, rng: np.random.Generator, advance: Callable[[int], None]
    ) -> None:
        super().__init__()
        self.sample = Reservoir(sample_size)
        self.rng = rng
        self.advance = advance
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
