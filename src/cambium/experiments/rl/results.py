"""What an agent's run measured: the content of its `results.json`."""

from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from cambium import metrics
from cambium.experiments.rl.agent import Experience

FORMAT = 1


class Stage(Experience):
    rewards: list[float]
    """On every task, after learning this one."""
    cpu_seconds: float

    @property
    def online(self) -> float | None:
        return metrics.mean(reward for _, reward in self.episodes)


class AgentResult(BaseModel):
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
    stages: list[Stage]
    folder: Path | None = Field(None, exclude=True)

    @classmethod
    def of(
        cls, untrained: list[float], stages: list[Stage], best: float | None, **facts: Any
    ) -> Self:
        matrix = [stage.rewards for stage in stages]
        online, final = metrics.mean(stage.online for stage in stages), float(np.mean(matrix[-1]))
        seconds, score = sum(stage.cpu_seconds for stage in stages), None
        if best and online is not None:
            score = metrics.challenge_score(
                online / best, final / best, seconds, metrics.REINFORCEMENT_SECONDS
            )
        # Rewards that are costs count from the untrained policy's, since their zero is the best.
        floors, reached = np.minimum(0, untrained), np.diag(matrix)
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
