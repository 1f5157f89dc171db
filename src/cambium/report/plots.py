"""The plots of one run, of one agent and of one evaluation."""

from __future__ import annotations

import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from cambium.errors import printable
from cambium.experiments.results import Result
from cambium.report import tables
from cambium.store.figures import save_figure

if TYPE_CHECKING:
    from cambium.experiments.rl.results import AgentResult
    from cambium.service.evaluate import Evaluation

MARKED_STAGES = 25
MOST_PLOTTED_CLASSES = 40
CURVE_PARTS = 10  # of a stage
DIAGNOSIS_PLOT = "diagnosis.png"
MOST_NAMED_CLASSES = 30
SMOOTHED_EPISODES = 20


def save_accuracy_plot(result: Result, path: Path) -> None:
    """Plot top-1 accuracy against the number of classes seen."""
    stages = result.stages
    settings = result.settings
    unit = "domains" if "domains" in settings else "classes"
    seen = [number if stage.domain else stage.seen for number, stage in enumerate(stages, 1)]
    thin = {"linewidth": 1, "markersize": 3}
    curves = [
        (f"all {unit}", [stage.top1 for stage in stages], {"linewidth": 2.2, "zorder": 3}),
        (f"old {unit}", [stage.old for stage in stages], thin | {"linestyle": "--"}),
        (f"new {unit}", [stage.new for stage in stages], thin | {"linestyle": ":"}),
        *((name, curve, thin) for name, curve in result.other_curves().items()),
    ]
    figure = Figure(figsize=(6, 4))
    figure.subplots_adjust(left=0.12, right=0.97, bottom=0.13, top=0.9)
    axes = figure.subplots()
    for label, values, style in curves:
        heights = [math.nan if value is None else value for value in values]
        marker = "o" if len(stages) <= MARKED_STAGES else ""
        axes.plot(seen, heights, label=label, marker=marker, **style)  # type: ignore[arg-type]
    axes.set_title(
        f"{settings['method']} on {Path(settings['data']['name']).name}", parse_math=False
    )
    axes.set(xlabel=f"{unit.capitalize()} seen", ylabel="Top-1 accuracy (%)")
    axes.set_ylim(max(-1, axes.get_ylim()[0]), min(101, axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    save_figure(figure, path)


def save_confusion_plot(evaluation: Evaluation, path: Path) -> None:
    """Plot each true class's answers as shares; of many classes, those with the most errors."""
    errors: Counter[str] = Counter(dict.fromkeys(evaluation.photos, 0))
    for name, answers in evaluation.confusions.items():
        errors.update(answers)
        errors[name] += sum(answers.values())
    shown = sorted(name for name, _ in errors.most_common(MOST_PLOTTED_CLASSES))
    rows = [name for name in shown if name in evaluation.photos]
    counts = np.array(
        [[evaluation.confusions.get(row, {}).get(c, 0) for c in shown] for row in rows]
    )
    for position, name in enumerate(rows):
        wrong = sum(evaluation.confusions.get(name, {}).values())
        counts[position, shown.index(name)] = evaluation.photos[name] - wrong
    shares = 100 * counts / np.array([evaluation.photos[name] for name in rows])[:, None]
    figure = Figure(figsize=(4.5 + 0.25 * len(shown), 3.5 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if shares[row, column] > 60 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", size=7, color=colour)
    style: dict[str, Any] = {"fontsize": 8, "parse_math": False}
    axes.set_xticks(range(len(shown)), map(shortened, shown), rotation=90, **style)
    axes.set_yticks(range(len(rows)), map(shortened, rows), **style)
    part = f"; the {len(shown)} classes with most errors" if len(shown) < len(errors) else ""
    axes.set(xlabel="Predicted", ylabel="True", title=f"Accuracy {evaluation.accuracy:.1f}%{part}")
    figure.colorbar(image, shrink=0.6, label="Share of the class's photos (%)")
    save_figure(figure, path)


def shortened(name: str) -> str:
    """Return a name that fits beside an axis."""
    return printable(name if len(name) <= 30 else f"{name[:19]}…{name[-10:]}")


def save_online_plot(result: Result, path: Path) -> None:
    """Plot an online run: its tasks, its accuracy over time, and its losses and logged values."""
    online = [stage.online for stage in result.stages if stage.online]
    terms = list(dict.fromkeys(name for each in online for name in each.losses))
    logged = {
        title
        for stage in result.stages
        for row in stage.history
        for name in row.get("logged", ())
        for title in (name, f"{name} ({row['phase']})")
    }
    figure = Figure(figsize=(9, 5.6 + 1.7 * len(terms)), layout="constrained")
    bars, accuracy, *panels = figure.subplots(
        2 + len(terms), sharex=True, height_ratios=[1.5, 1.5, *[1] * len(terms)]
    )
    final = result.accuracy_matrix[-1]
    _draw_bars(bars, [each.accuracy for each in online], final, "Accuracy (%)", centre=0.5)
    ends = np.arange(1, len(online) + 1)
    accuracy.plot(
        ends,
        np.array([stage.top1 for stage in result.stages], float),
        "o-",
        color="C1",
        label="test, on all tasks so far",
    )
    curves = [
        [part.mean() for part in np.array_split(each.curve, CURVE_PARTS) if len(part)]
        for each in online
    ]
    accuracy.plot(*_along_stages(curves), color="C0", linewidth=1, label="online")
    accuracy.set(ylabel="Accuracy (%)", ylim=(0, 102))
    accuracy.legend(
        loc="lower right", ncols=2, bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0
    )
    for axes, name in zip(panels, terms, strict=True):
        axes.plot(
            *_along_stages([each.losses.get(name, []) for each in online]), linewidth=1, color="C2"
        )
        if name in logged:
            axes.set_ylabel(name, parse_math=False)
        else:
            axes.set_ylabel(f"Loss: {name}", parse_math=False)
            axes.set_ylim(bottom=0)
    for axes in (accuracy, *panels):
        axes.grid(axis="x", alpha=0.4)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[-1].set(xlabel="Tasks learnt", xlim=(0, len(online) + 0.1))
    figure.axes[-1].xaxis.set_major_locator(MaxNLocator(20, integer=True))
    figure.suptitle(tables.title(result), parse_math=False, fontsize=11, wrap=True)
    save_figure(figure, path)


def _draw_bars(
    axes: Axes, online: list[float | None], final: list[float | None], label: str, centre: float
) -> None:
    """Draw two bars for each task, the first task's around `centre`."""
    for offset, name, values in ((-0.18, "online", online), (0.18, "final", final)):
        heights = np.array(values, float)
        mean = f": {np.nanmean(heights):.1f}" if np.isfinite(heights).any() else ""
        axes.bar(np.arange(len(heights)) + centre + offset, heights, 0.36, label=name + mean)
    axes.set_ylabel(label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", ncols=2, bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0)


def _along_stages(curves: list[list[float]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of the curves, with each stage one unit wide however long it took."""
    times = [
        index + (np.arange(len(curve)) + 0.5) / max(1, len(curve))
        for index, curve in enumerate(curves)
    ]
    return np.concatenate(times), np.concatenate(curves)


def save_diagnosis_plot(result: Result, path: Path) -> None:
    """Plot why a run lost accuracy: class by class over time, and stage by stage."""
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    shares = tables.stage_shares(result)
    panels = figure.subplot_mosaic("cc;ms" if len(shares) else "c;m", height_ratios=(5, 4))
    image = _classes_over_time(panels["c"], result)
    matrix = np.array(result.accuracy_matrix, float)
    _draw_matrix(panels["m"], matrix, ("Accuracy", "On stage", "After stage"))
    if len(shares):
        _draw_matrix(
            panels["s"], shares, ("Where the final predictions go", "Predicted stage", "True stage")
        )
    figure.colorbar(image, ax=list(panels.values()), shrink=0.6, label="%")
    figure.suptitle(tables.title(result), parse_math=False, fontsize=11, wrap=True)
    save_figure(figure, path)


def _classes_over_time(axes: Axes, result: Result) -> Any:
    """Draw each class's accuracy. Each test colours the time that led up to it."""
    names = list(result.per_class)
    columns = []
    edges = [0.0]
    for index, stage in enumerate(result.stages):
        tests = [*(probe.per_class for probe in stage.during), stage.per_class]
        columns += [[*test, *[None] * (len(names) - len(test))] for test in tests]
        edges += np.linspace(index, index + 1, len(tests) + 1)[1:].tolist()
    values = np.array(columns, float).T
    image = axes.pcolormesh(edges, np.arange(len(names) + 1), values, vmin=0, vmax=100)
    if len(names) <= MOST_NAMED_CLASSES:
        labels = map(shortened, names)
        axes.set_yticks(np.arange(len(names)) + 0.5, labels, parse_math=False, fontsize=8)
    axes.set(title="Accuracy of each class", xlabel="Stages learnt", ylabel="Class, by arrival")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.invert_yaxis()
    return image


def _draw_matrix(
    axes: Axes,
    values: np.ndarray,
    titles: tuple[str, str, str],
    limits: tuple[float, float] = (0, 100),
) -> Any:
    """Draw a square table as colours. The titles are its own, its columns' and its rows'."""
    end = len(values) + 0.5
    low, high = limits
    image = axes.imshow(values, vmin=low, vmax=high, extent=(0.5, end, end, 0.5), aspect="auto")
    for (row, column), value in np.ndenumerate(values if len(values) <= 10 else []):
        if not np.isnan(value):
            colour = "white" if value < low + 0.6 * (high - low) else "black"
            axes.text(column + 1, row + 1, f"{value:.0f}", ha="center", va="center", color=colour)
    axes.set(title=titles[0], xlabel=titles[1], ylabel=titles[2])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return image


def save_reward_plot(result: AgentResult, path: Path) -> None:
    """Plot an agent's rewards in training and in the tests."""
    figure = Figure(figsize=(10, 7), layout="constrained")
    panels = figure.subplot_mosaic("tt;mb", height_ratios=(4, 5))
    start = 0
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
    image = _draw_matrix(
        panels["m"], matrix, ("Reward in the tests", "On task", "After task"), limits
    )
    figure.colorbar(image, ax=panels["m"])
    _draw_bars(panels["b"], [s.online for s in result.stages], list(matrix[-1]), "Reward", centre=1)
    panels["b"].set_xlabel("Task")
    panels["b"].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.suptitle(tables.agent_title(result), parse_math=False, fontsize=11, wrap=True)
    save_figure(figure, path)
