"""Why a run lost accuracy: stage by stage, and class by class over time."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from rich.table import Table

from cambium import metrics
from cambium.experiments.results import Result
from cambium.report import figures, tables
from cambium.report.tables import percent

PLOT = "diagnosis.png"
MOST_NAMED_CLASSES = 30


def table(result: Result) -> Table:
    """The last two columns and the final accuracy add up to 100."""
    shares = _stage_shares(result)
    found = tables.plain_table(
        ["Stage", "Transfer", "Intransig.", "Learnt", "Final", "Forgotten", "Strayed", "Mistaken"]
    )
    for index, stage in enumerate(result.stages):
        history = [row[index] for row in result.accuracy_matrix[index:]]
        final, earlier = history[-1], [value for value in history[:-1] if value is not None]
        strayed = None if final is None or not len(shares) else 100 - shares[index, index]
        values = (
            *(stage.forward_transfer, stage.intransigence, history[0], final),
            metrics.difference(max(earlier, default=None), final),
            strayed,
            metrics.difference(100 - (strayed or 0), final),
        )
        found.add_row(str(index + 1), *map(percent, values))
    return found


def summary(result: Result) -> str:
    error, strayed = metrics.difference(100, result.final_accuracy), result.inter_task_confusion
    lines = [f"The final error is {percent(error)}."]
    if strayed:
        lines.append(
            f"{percent(strayed)} of it is images that strayed into another stage's classes, and "
            f"{percent(metrics.difference(error, strayed))} mistakes within the right stage.\n"
            f"With the stage known, the accuracy is {percent(result.stages[-1].task_accuracy)}."
        )
    lines += [f"{name}: {scores}." for name, scores in tables.other_scores(result).items()]
    if result.intransigence is None:
        lines.append("For intransigence, run with --reference DIR.")
    return "\n".join(lines)


def save_plot(result: Result, path: Path) -> None:
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    shares = _stage_shares(result)
    panels = figure.subplot_mosaic("cc;ms" if len(shares) else "c;m", height_ratios=(5, 4))
    image = _classes_over_time(panels["c"], result)
    matrix = np.array(result.accuracy_matrix, float)
    draw_by_stage(panels["m"], matrix, ("Accuracy", "On stage", "After stage"))
    if len(shares):
        draw_by_stage(
            panels["s"], shares, ("Where the final predictions go", "Predicted stage", "True stage")
        )
    figure.colorbar(image, ax=list(panels.values()), shrink=0.6, label="%")
    figure.suptitle(tables.title(result), parse_math=False, fontsize=11, wrap=True)
    figures.save(figure, path)


def _stage_shares(result: Result) -> np.ndarray:
    counts = np.array(result.stage_confusion, float, ndmin=2)[: len(result.stage_confusion)]
    return 100 * counts / counts.sum(1, keepdims=True).clip(min=1)


def _classes_over_time(axes: Axes, result: Result) -> Any:
    """Each stage is one unit wide, and each test colours the time that led up to it."""
    names, columns, edges = list(result.per_class), [], [0.0]
    for index, stage in enumerate(result.stages):
        tests = [*(probe.per_class for probe in stage.during), stage.per_class]
        columns += [[*test, *[None] * (len(names) - len(test))] for test in tests]
        edges += np.linspace(index, index + 1, len(tests) + 1)[1:].tolist()
    values = np.array(columns, float).T
    image = axes.pcolormesh(edges, np.arange(len(names) + 1), values, vmin=0, vmax=100)
    if len(names) <= MOST_NAMED_CLASSES:
        labels = map(figures.shortened, names)
        axes.set_yticks(np.arange(len(names)) + 0.5, labels, parse_math=False, fontsize=8)
    axes.set(title="Accuracy of each class", xlabel="Stages learnt", ylabel="Class, by arrival")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.invert_yaxis()
    return image


def draw_by_stage(
    axes: Axes,
    values: np.ndarray,
    titles: tuple[str, str, str],
    limits: tuple[float, float] = (0, 100),
) -> Any:
    """A square table as colours. The titles are its own, its columns' and its rows'."""
    end, (low, high) = len(values) + 0.5, limits
    image = axes.imshow(values, vmin=low, vmax=high, extent=(0.5, end, end, 0.5), aspect="auto")
    for (row, column), value in np.ndenumerate(values if len(values) <= 10 else []):
        if not np.isnan(value):
            colour = "white" if value < low + 0.6 * (high - low) else "black"
            axes.text(column + 1, row + 1, f"{value:.0f}", ha="center", va="center", color=colour)
    axes.set(title=titles[0], xlabel=titles[1], ylabel=titles[2])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return image
