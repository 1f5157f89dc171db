"""The runner of an agent's benchmark: learn task by task, and after each test on them all."""

import contextlib
import logging
import os
import time
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cambium
from cambium import plugins
from cambium.errors import CambiumError
from cambium.experiments import configs
from cambium.experiments.rl import methods
from cambium.experiments.rl.agent import Agent, AgentDefinition, PPOSettings, load_agent
from cambium.experiments.rl.environments import Spaces, make_env, task_sequence
from cambium.experiments.rl.options import RLOptions, Task
from cambium.experiments.rl.results import (
    AGENT_CHECKPOINT,
    AgentCheckpoint,
    AgentDir,
    AgentResult,
    TaskResult,
)
from cambium.store import fingerprints
from cambium.store.files import inside

log = logging.getLogger(__name__)

LIBRARIES = ("stable-baselines3", "gymnasium", "torch")


def rl(config: str | os.PathLike[str] | None = None, **options: Any) -> AgentResult:
    """Run an agent through a sequence of changing environments.

    Args:
        config: A recipe.
        **options: The fields of `RLOptions`, which override the recipe.

    Returns:
        The rewards and scores. With `out`, they and the agent are saved there too.

    Example:
        ```python
        result = cambium.rl(method="ewc", vary="CartPole-v1", stages=3, out="runs/ewc")
        print(result.final_reward, result.forgetting)
        ```
    """
    first, *others = runs_of(config, options)
    if others:
        raise CambiumError("`rl` takes one seed.")
    return train_agent(first)


def runs_of(config: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> list[RLOptions]:
    """Return the options of each seed. Several seeds get a subfolder each."""
    runs = configs.for_each_seed(RLOptions, configs.merged(config, overrides))
    return [
        run.model_copy(update={"out": inside(run.out, f"seed-{run.seed}")})
        if run.out and runs[1:]
        else run
        for run in runs
    ]


def train_agent(options: RLOptions, default_parent: Path | None = None) -> AgentResult:
    """Run one seed. Without `out`, it gets a folder in `default_parent`, if that is given."""
    for path in options.plugins:
        plugins.import_file(path)
    method = methods.agent_method(options.method)
    tasks = task_sequence(options)
    definition = AgentDefinition(
        method=method.name,
        settings=method.Settings.parse(options.settings, method.name).model_dump(mode="json"),
        ppo=PPOSettings.parse(options.ppo, "PPO"),
        spaces=Spaces.of(tasks),
        seed=options.seed,
    )
    settings = {
        "cambium": cambium.__version__,
        **definition.model_dump(mode="json", exclude={"format", "tasks_learnt"}),
        **options.model_dump(include={"steps", "test_episodes"}),
        "tasks": [
            task.model_dump(mode="json", fallback=repr) | {"env": task.name} for task in tasks
        ],
        "best_reward": options.best_reward or _best_reward(tasks),
    }
    identity = fingerprints.of_json(settings)
    settings["identity"] = identity
    settings["versions"] = {name: version(name) for name in LIBRARIES}
    out = options.out
    if out is None and default_parent:
        out = default_parent / f"rl-{method.name}-{identity[:8]}"
    folder = AgentDir(out, identity) if out else None
    with folder.claim(options.overwrite) if folder else contextlib.nullcontext() as resume:
        if folder and resume:
            checkpoint = folder.read_checkpoint()
            log.warning("Resuming after task %d.", len(checkpoint.stages))
            agent = load_agent(folder.path / AGENT_CHECKPOINT, options.device)
        else:
            agent = Agent(definition, options.device)
            untrained = [agent.evaluate(task, options.test_episodes) for task in tasks]
            checkpoint = AgentCheckpoint(identity=identity, untrained=untrained)
        for task in tasks[len(checkpoint.stages) :]:
            start = time.process_time()
            experience = agent.learn(task, options.steps, options.progress)
            rewards = [agent.evaluate(each, options.test_episodes) for each in tasks]
            seconds = time.process_time() - start
            stage = TaskResult(**dict(experience), rewards=rewards, cpu_seconds=seconds)
            checkpoint.stages.append(stage)
            if folder:
                folder.save_checkpoint(agent, checkpoint)
        best = settings["best_reward"]
        result = AgentResult.of(
            checkpoint.untrained, checkpoint.stages, best, settings=settings, folder=out
        )
        if folder:
            folder.finish(agent, result)
    return result


def _best_reward(tasks: list[Task]) -> float | None:
    """Return an episode's best reward where it is known: CartPole pays 1 for each step."""
    if not all(task.name.startswith("CartPole-") for task in tasks):
        return None
    with contextlib.ExitStack() as opened:
        specs = [opened.enter_context(make_env(task)).spec for task in tasks]
    return sum(spec.max_episode_steps or 0 for spec in specs if spec) / len(tasks)
