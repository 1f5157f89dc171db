"""What each method keeps of the rewired CartPoles, and what it adds to PPO's time.

python benchmarks/reinforcement.py [--only kept time]
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import cambium
from cambium.experiments.rl.agent import Agent, AgentDefinition, PPOSettings
from cambium.experiments.rl.environments import Spaces
from cambium.experiments.rl.options import Task

RECIPE = Path(__file__).parents[1] / "recipes/challenge/rewired-cartpole.toml"
METHODS, SEEDS = ("finetune", "ewc", "der-dark"), (1, 2, 3)
TIMED_STEPS, ROUNDS = 5120, 5


def kept():
    """Of the earlier tasks' reward in all, and of the single task and seed that keeps least."""
    print("| Method | Reached | Final | Kept | Least kept | CL score |\n|---|---|---|---|---|---|")
    for method in METHODS:
        runs = [cambium.rl(RECIPE, method=method, seed=seed, progress=False) for seed in SEEDS]
        matrices = np.array([run.reward_matrix for run in runs])
        reached, final = matrices.diagonal(axis1=1, axis2=2), matrices[:, -1]
        shares = ", ".join(f"{s:.0%}" for s in final[:, :-1].sum(1) / reached[:, :-1].sum(1))
        least, score = (final / reached).min(), statistics.mean(run.score for run in runs)
        cells = f"{reached.mean():.0f} | {final.mean():.0f} | {shares} | {least:.0%} | {score:.3f}"
        print(f"| `{method}` | {cells} |", flush=True)


def timed():
    """A later task, with its consolidation, beside the library alone at the same settings."""
    task, settings = Task(env="CartPole-v1"), PPOSettings()
    bare = PPO(
        "MlpPolicy",
        make_vec_env(task.env, settings.n_envs),
        device="cpu",
        **settings.model_dump(exclude={"n_envs", "net_arch"}),
    )
    learners = {"Stable-Baselines3": lambda: bare.learn(TIMED_STEPS)}
    for method in METHODS:
        agent = Agent(
            AgentDefinition(
                method=method, settings={}, ppo=settings, spaces=Spaces.of([task]), seed=1
            )
        )
        learners[method] = lambda agent=agent: agent.learn(task, TIMED_STEPS)
    seconds = {name: [] for name in learners}
    for _ in range(ROUNDS + 1):
        for name, learn in learners.items():
            start = time.perf_counter()
            learn()
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    for name, median in medians.items():
        added = median / medians["Stable-Baselines3"] - 1
        print(f"{name}: {1e6 * median / TIMED_STEPS:.0f} µs a step, {added:+.0%}")


if __name__ == "__main__":
    parser, parts = argparse.ArgumentParser(description=__doc__), {"kept": kept, "time": timed}
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for part in parser.parse_args().only:
        parts[part]()
