"""What an agent's run measured, and the folder that keeps it."""

import contextlib
import json
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field
from safetensors import SafetensorError

from cambium import metrics
from cambium.errors import CambiumError
from cambium.experiments.results import RESULTS
from cambium.experiments.rl.agent import Agent, Experience, read_metadata
from cambium.experiments.run_dir import UNKNOWN_IDENTITY, UNREADABLE, RunDir
from cambium.store.documents import read_json
from cambium.store.files import write_atomically

FORMAT = 1
AGENT = "agent.safetensors"
AGENT_CHECKPOINT = ".checkpoint.safetensors"
REWARD_PLOT = "rewards.png"


class TaskResult(Experience):
    """What was measured while and after one task was learnt."""

    rewards: list[float]
    """The test reward on every task, after learning this one."""
    cpu_seconds: float

    @property
    def online(self) -> float | None:
        """The mean reward of the episodes in training."""
        return metrics.mean(reward for _, reward in self.episodes)


class AgentResult(BaseModel):
    """What an agent's run measured: the content of its `results.json`."""

    format: int = FORMAT
    track: Literal["reinforcement"] = "reinforcement"
    online_reward: float | None
    final_reward: float
    forgetting: float | None
    kept: list[float | None]
    """For each task, its final reward as a share of the one right after it was learnt."""
    score: float | None
    cpu_seconds: float
    settings: dict[str, Any]
    untrained: list[float]
    reward_matrix: list[list[float]]
    stages: list[TaskResult]
    folder: Path | None = Field(None, exclude=True)

    @classmethod
    def of(
        cls, untrained: list[float], stages: list[TaskResult], best: float | None, **facts: Any
    ) -> Self:
        """Summarise a run's tasks. `best` is an episode's best reward, for the CL score."""
        matrix = [stage.rewards for stage in stages]
        online = metrics.mean(stage.online for stage in stages)
        final = float(np.mean(matrix[-1]))
        seconds = sum(stage.cpu_seconds for stage in stages)
        score = None
        if best and online is not None:
            score = metrics.challenge_score(
                online / best, final / best, seconds, metrics.REINFORCEMENT_SECONDS
            )
        # Rewards that are costs count from the untrained policy's, since their zero is the best.
        floors = np.minimum(0, untrained)
        reached = np.diag(matrix)
        spans = zip(matrix[-1] - floors, reached - floors, strict=True)
        return cls(
            online_reward=online,
            final_reward=final,
            forgetting=metrics.forgetting(matrix),
            kept=[left / had if had > 0 else None for left, had in spans],
            score=score,
            cpu_seconds=seconds,
            untrained=untrained,
            reward_matrix=matrix,
            stages=stages,
            **facts,
        )


class AgentCheckpoint(BaseModel):
    """How far a run has come. It is kept in the metadata of the checkpoint's agent."""

    identity: str
    untrained: list[float]
    stages: list[TaskResult] = []


class AgentDir(RunDir):
    """The folder of an agent's run."""

    outputs = (RESULTS, AGENT)
    plots = (REWARD_PLOT,)

    def checkpoint_identity(self) -> str | None:
        with contextlib.suppress(*UNREADABLE, SafetensorError):
            return self.read_checkpoint().identity
        return UNKNOWN_IDENTITY if (self.path / AGENT_CHECKPOINT).exists() else None

    def read_checkpoint(self) -> AgentCheckpoint:
        notes = read_metadata(self.path / AGENT_CHECKPOINT)
        return AgentCheckpoint.model_validate_json(notes["progress"])

    def save_checkpoint(self, agent: Agent, checkpoint: AgentCheckpoint) -> None:
        agent.save(self.path / AGENT_CHECKPOINT, {"progress": checkpoint.model_dump_json()})

    def finish(self, agent: Agent, result: AgentResult) -> None:
        """Write the agent and the results, and only then remove the checkpoint."""
        agent.save(self.path / AGENT)
        write_atomically(self.path / RESULTS, result.model_dump_json().encode())
        (self.path / AGENT_CHECKPOINT).unlink()

    def require_own_model(self) -> None:
        """Refuse a folder whose agent is not the one that its results or checkpoint describe."""
        if not (self.path / AGENT).exists():
            return
        with contextlib.suppress(*UNREADABLE, SafetensorError):
            results = read_json(self.path / RESULTS)
            described = results["settings"] | {"tasks_learnt": len(results["stages"])}
            if self._definition(AGENT).items() <= described.items():
                return
        # The run may have been stopped between saving the agent and the results.
        with contextlib.suppress(*UNREADABLE, SafetensorError):
            if self._definition(AGENT) == self._definition(AGENT_CHECKPOINT):
                return
        raise CambiumError(
            f"{self.path / AGENT} is not the agent that a run saved there, and this run would "
            "replace it. Choose another folder, or move the agent."
        )

    def _definition(self, name: str) -> dict[str, Any]:
        definition = json.loads(read_metadata(self.path / name)["agent"])
        del definition["format"]
        return definition
