"""The methods that keep an agent's earlier tasks, by adding to PPO's gradient."""

from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from cambium import settings
from cambium.engine.batches import Batch
from cambium.engine.loss_output import Named
from cambium.engine.step import Gradients
from cambium.errors import CambiumError, needs_extra
from cambium.parts.losses import Distance, dark_distance
from cambium.parts.memory import Reservoir
from cambium.parts.regularization import QuadraticPenalty, importances

with needs_extra("Reinforcement learning", "rl"):
    from stable_baselines3.common.policies import ActorCriticPolicy


OBSERVATIONS_AT_ONCE = 256


class AgentMethod(nn.Module):
    """PPO alone, and the base of the other methods."""

    class Settings(settings.Settings):
        pass

    name: ClassVar[str] = "finetune"

    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.settings = settings

    @property
    def sample_size(self) -> int:
        """How many of a task's observations `consolidate` wants."""
        return 0

    def pull(self, policy: ActorCriticPolicy, rng: np.random.Generator) -> Named:
        """Add to the clipped gradients before one of PPO's updates, and return the loss terms."""
        return {}

    def consolidate(
        self, policy: ActorCriticPolicy, observations: Tensor, rng: np.random.Generator
    ) -> None:
        """Remember a finished task, from an even sample of all that was observed in it."""


class AgentEWC(AgentMethod):
    """Holds the weights by the Fisher information of the policy's own actions."""

    class Settings(AgentMethod.Settings):
        strength: NonNegativeFloat = 10.0
        """λ in (λ/2) Σ F (θ - θ°)²."""
        observations: PositiveInt = 2000
        """Observations of each task to measure F on."""

    name = "ewc"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.anchor = QuadraticPenalty()

    @property
    def sample_size(self) -> int:
        return self.settings.observations

    def pull(self, policy: ActorCriticPolicy, rng: np.random.Generator) -> Named:
        weights = dict(policy.named_parameters())
        penalty = self.anchor.penalised(Gradients({}, {}, 0), weights, self.settings.strength / 2)
        for name, gradient in penalty.tensors.items():
            weights[name].grad += gradient  # type: ignore[operator]
        return penalty.terms

    def consolidate(
        self, policy: ActorCriticPolicy, observations: Tensor, rng: np.random.Generator
    ) -> None:
        def likelihood(batch: Batch) -> list[Tensor]:
            actions = policy.get_distribution(batch.pixels)
            return [actions.log_prob(actions.sample().detach())]

        parts = observations.split(OBSERVATIONS_AT_ONCE)
        fisher = importances(
            policy, likelihood, [Batch(part, torch.zeros(len(part))) for part in parts]
        )
        self.anchor.add(dict(policy.named_parameters()), fisher)


class DarkReplay(AgentMethod):
    """Matches the logits and values that each task's final policy gave for its observations.

    Stored actions are never replayed: PPO's gradient holds only for the present policy's own.
    """

    class Settings(AgentMethod.Settings):
        memory_size: PositiveInt = 5000
        """Observations to store, of all tasks together."""
        replay_size: PositiveInt = 128
        """Stored observations in each update."""
        alpha: NonNegativeFloat = 0.5
        """The weight of the distance between the logits, or the means of continuous actions."""
        beta: NonNegativeFloat = 0.0
        """The same for the values, which acting does not need. They are as large as the returns."""
        distance: Distance = "mse"
        """Squared or absolute differences."""

    name = "der-dark"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.memory = Reservoir(settings.memory_size)

    @property
    def sample_size(self) -> int:
        return self.settings.memory_size

    def pull(self, policy: ActorCriticPolicy, rng: np.random.Generator) -> Named:
        if not len(self.memory):
            return {}
        settings = self.settings
        terms = {}
        stored = {
            n: t.to(policy.device) for n, t in self.memory.sample(settings.replay_size, rng).items()
        }
        with torch.enable_grad():
            for name, outputs in _outputs(
                policy, stored["observations"], settings.beta > 0
            ).items():
                weight = settings.alpha if name == "logits" else settings.beta
                terms[f"dark {name}"] = (
                    weight * dark_distance(outputs, stored[name], settings.distance).mean()
                )
            torch.autograd.backward(list(terms.values()))
        return {name: term.detach() for name, term in terms.items()}

    @torch.no_grad()
    def consolidate(
        self, policy: ActorCriticPolicy, observations: Tensor, rng: np.random.Generator
    ) -> None:
        """Store the final policy's outputs. Those of an untrained one are not worth keeping."""
        for part in observations.split(OBSERVATIONS_AT_ONCE):
            self.memory.offer(rng, observations=part, **_outputs(policy, part, True))


def _outputs(policy: ActorCriticPolicy, observations: Tensor, with_values: bool) -> Named:
    """Return the policy's logits, and if asked its values."""
    features: Any = policy.extract_features(observations)
    outputs = {"logits": policy.action_net(policy.mlp_extractor.forward_actor(features))}
    if with_values:
        outputs["values"] = policy.value_net(policy.mlp_extractor.forward_critic(features))
    return outputs


METHODS = {kind.name: kind for kind in (AgentMethod, AgentEWC, DarkReplay)}


def agent_method(name: str) -> type[AgentMethod]:
    """Return the method of that name."""
    if (method := METHODS.get(name.lower().replace("_", "-"))) is None:
        raise CambiumError(f"An agent's method is one of {', '.join(METHODS)}, not {name!r}.")
    return method
