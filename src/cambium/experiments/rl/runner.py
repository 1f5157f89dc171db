"""An agent's benchmark: learn task by task, and after each test on them all."""

import contextlib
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
from cambium.experiments.rl.agent import Agent, Definition, Learning, load_agent
from cambium.experiments.rl.environments import Spaces, make_env, schedule
from cambium.experiments.rl.folder import AGENT, CHECKPOINT, Progress, claimed
from cambium.experiments.rl.options import RLOptions, Task
from cambium.experiments.rl.results import AgentResult, Stage
from cambium.experiments.run_folder import RESULTS
from cambium.store import fingerprints
from cambium.store.files import inside, write_atomically


def rl(config: str | os.PathLike[str] | None = None, **options: Any) -> AgentResult:
    """Runs one agent. The options are the fields of `RLOptions`, and override the config."""
    first, *others = runs_of(config, options)
    if others:
        raise CambiumError("`rl` takes one seed.")
    return execute(first)


def runs_of(config: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> list[RLOptions]:
    """One for each seed. Several get a subfolder each."""
    runs = configs.for_each_seed(RLOptions, configs.merged(config, overrides))
    return [
        run.model_copy(update={"out": inside(run.out, f"seed-{run.seed}")})
        if run.out and runs[1:]
        else run
        for run in runs
    ]


def execute(options: RLOptions, default_parent: Path | None = None) -> AgentResult:
    for path in options.plugins:
        plugins.import_file(path)
    kind, tasks = methods.by_name(options.method), schedule(options)
    definition = Definition(
        method=kind.name,
        settings=kind.Settings.parse(options.settings, kind.name).model_dump(mode="json"),
        ppo=Learning.parse(options.ppo, "PPO"),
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
    identity, out = fingerprints.of_json(settings), options.out
    if out is None and default_parent:
        out = default_parent / f"rl-{kind.name}-{identity[:8]}"
    with claimed(out, identity, options.overwrite) as progress:
        agent = (
            load_agent(out / CHECKPOINT, options.device)
            if out and progress
            else Agent(definition, options.device)
        )

        def test() -> list[float]:
            return [agent.evaluate(task, options.test_episodes) for task in tasks]

        progress = progress or Progress(identity=identity, untrained=test())
        for task in tasks[len(progress.stages) :]:
            start = time.process_time()
            experience = agent.learn(task, options.steps, options.progress)
            progress.stages.append(
                Stage(**dict(experience), rewards=test(), cpu_seconds=time.process_time() - start)
            )
            if out:
                agent.save(out / CHECKPOINT, {"progress": progress.model_dump_json()})
        settings |= {
            "identity": identity,
            "versions": {n: version(n) for n in ("stable-baselines3", "gymnasium", "torch")},
        }
        result = AgentResult.of(
            progress.untrained,
            progress.stages,
            settings["best_reward"],
            settings=settings,
            folder=out,
        )
        if out:
            agent.save(out / AGENT)
            write_atomically(out / RESULTS, result.model_dump_json().encode())
            (out / CHECKPOINT).unlink()
    return result


def _best_reward(tasks: list[Task]) -> float | None:
    """CartPole pays 1 for each step."""
    if not all(task.name.startswith("CartPole-") for task in tasks):
        return None
    with contextlib.ExitStack() as opened:
        specs = [opened.enter_context(make_env(task)).spec for task in tasks]
    return sum(spec.max_episode_steps or 0 for spec in specs if spec) / len(tasks)
