"""An agent's run for the terminal, and in one figure."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from rich.table import Table

from cambium.experiments.rl.results import AgentResult
from cambium.report import diagnosis, figures, online, tables

SMOOTHED_EPISODES = 20


def title(result: AgentResult) -> str:
    settings = result.settings
    names = ", ".join(dict.fromkeys(task["env"] for task in settings["tasks"]))
    return f"{settings['method']} on {len(result.stages)} tasks of {names}, seed {settings['seed']}"


def table(result: AgentResult) -> Table:
    """The reward of an episode on each task."""
    found = tables.plain_table(
        ["After", *(f"On {n}" for n in range(1, len(result.stages) + 1)), "Online"]
    )
    found.add_row("none", *(f"{reward:.1f}" for reward in result.untrained), "-")
    for number, stage in enumerate(result.stages, 1):
        found.add_row(
            str(number), *(f"{r:.1f}" for r in stage.rewards), tables.percent(stage.online)
        )
    found.add_row("kept", *("-" if share is None else f"{share:.0%}" for share in result.kept), "")
    return found


def summary(result: AgentResult) -> str:
    score = "needs --best-reward" if result.score is None else f"{result.score:.4f}"
    lines = {
        "Online reward": tables.percent(result.online_reward),
        "Final reward": tables.percent(result.final_reward),
        "Forgetting": tables.percent(result.forgetting),
        "CL score": score,
        "CPU time": f"{result.cpu_seconds:.1f} s",
    }
    return "\n".join(f"{name:<22}{value}" for name, value in lines.items())


def save_plot(result: AgentResult, path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    panels, start = figure.subplot_mosaic("tt;mb", height_ratios=(4, 5)), 0
    for stage in result.stages:
        steps, rewards = np.array(stage.episodes).reshape(-1, 2).T
        recent = [
            rewards[max(0, end - SMOOTHED_EPISODES) : end].mean()
            for end in range(1, len(rewards) + 1)
        ]
        panels["t"].plot(start + steps, rewards, ".", color="C0", alpha=0.2, markersize=2)
        panels["t"].plot(start + steps, recent, color="C0", linewidth=1.3)
        panels["t"].axvline(start, color="grey", linewidth=0.6)
        start += stage.steps
    panels["t"].set(xlabel="Steps", ylabel="Reward of an episode in training", xlim=(0, start))
    panels["t"].xaxis.set_major_formatter(EngFormatter(sep=""))
    matrix = np.array(result.reward_matrix)
    limits = (min(0, matrix.min()), max(matrix.max(), result.settings["best_reward"] or -np.inf))
    image = diagnosis.draw_by_stage(
        panels["m"], matrix, ("Reward in the tests", "On task", "After task"), limits
    )
    figure.colorbar(image, ax=panels["m"])
    online.draw_bars(
        panels["b"], [s.online for s in result.stages], list(matrix[-1]), "Reward", centre=1
    )
    panels["b"].set_xlabel("Task")
    panels["b"].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.suptitle(title(result), parse_math=False, fontsize=11, wrap=True)
    figures.save(figure, path)
