"""The figures of one run and of one evaluation."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cambium.experiments.results import Result
from cambium.report.figures import save, shortened
from cambium.service.evaluate import Evaluation

MARKED_STAGES = 25
MOST_PLOTTED_CLASSES = 40


def save_accuracy_plot(result: Result, path: Path) -> None:
    """Top-1 accuracy against the number of classes seen. The suffix decides the format."""
    stages, settings = result.stages, result.settings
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
    save(figure, path)


def save_confusion_plot(found: Evaluation, path: Path) -> None:
    """Each true class's answers, as shares. Of many classes, those with the most errors."""
    errors: Counter[str] = Counter(dict.fromkeys(found.photos, 0))
    for name, answers in found.confusions.items():
        errors.update(answers)
        errors[name] += sum(answers.values())
    shown = sorted(name for name, _ in errors.most_common(MOST_PLOTTED_CLASSES))
    rows = [name for name in shown if name in found.photos]
    counts = np.array([[found.confusions.get(row, {}).get(c, 0) for c in shown] for row in rows])
    for position, name in enumerate(rows):
        wrong = sum(found.confusions.get(name, {}).values())
        counts[position, shown.index(name)] = found.photos[name] - wrong
    shares = 100 * counts / np.array([found.photos[name] for name in rows])[:, None]
    figure = Figure(figsize=(4.5 + 0.25 * len(shown), 3.5 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if shares[row, column] > 60 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", size=7, color=colour)
    style: dict[str, Any] = {"fontsize": 8, "parse_math": False}
    axes.set_xticks(range(len(shown)), map(shortened, shown), rotation=90, **style)
    axes.set_yticks(range(len(rows)), map(shortened, rows), **style)
    part = f"; the {len(shown)} classes with most errors" * (len(shown) < len(errors))
    axes.set(xlabel="Predicted", ylabel="True", title=f"Accuracy {found.accuracy:.1f}%{part}")
    figure.colorbar(image, shrink=0.6, label="Share of the class's photos (%)")
    save(figure, path)
