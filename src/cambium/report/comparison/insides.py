"""Figures of what happens inside the runs. Each is None if it has nothing to show."""

from collections import Counter, defaultdict

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cambium.experiments.results import Result
from cambium.report.comparison import drawing
from cambium.report.comparison.grouping import Row
from cambium.report.figures import shortened

MOST_PAIRS = 15


def confusions(rows: list[Row]) -> Figure | None:
    """The commonest mistakes at the end: a run's test images of one class given to another."""
    counts: list[Counter[tuple[str, str]]] = [Counter() for _ in rows]
    for row, of_row in zip(rows, counts, strict=True):
        for result in _results(row):
            of_row.update({(a, b): n / len(row.runs) for a, b, n in result.confusions})
    # Each row has one vote, so that a method that fails does not decide alone.
    shares: Counter[tuple[str, str]] = Counter()
    for of_row in counts:
        total = of_row.total()
        shares.update({pair: n / total for pair, n in of_row.items()})
    if not (pairs := [pair for pair, _ in shares.most_common(MOST_PAIRS)]):
        return None
    shown = [(row, of_row) for row, of_row in zip(rows, counts, strict=True) if of_row]
    table = np.array([[of_row[pair] for _, of_row in shown] for pair in pairs])
    names = [drawing.label(row, 24) for row, _ in shown]
    size = (
        min(drawing.WIDTH, 3.2 + 0.4 * len(shown)),
        0.6 + 0.05 * max(map(len, names)) + 0.19 * len(pairs),
    )
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(
        np.where(table, table, np.nan), cmap="Blues", vmin=0, aspect="auto", interpolation="none"
    )
    for (y, x), count in np.ndenumerate(table):
        if count:
            colour = "white" if count > 0.6 * table.max() else "black"
            text = f"{count:.0f}" if count >= 0.95 else f"{count:.1f}".lstrip("0")
            axes.text(x, y, text, ha="center", va="center", size=6.5, color=colour, in_layout=False)
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(pairs)), [f"{shortened(a)} → {shortened(b)}" for a, b in pairs])
    figure.colorbar(image, label="Test images", shrink=0.7, pad=0.02)
    return figure


def losses(rows: list[Row]) -> Figure | None:
    """Each loss term's mean in every epoch of the first seed. A line ends where a stage does."""
    if not (rows := [r for r in rows if any(s.history for x in _results(r)[:1] for s in x.stages)]):
        return None
    figure, panels = drawing.panels(
        rows, ("Epoch, counted through all stages", "Loss"), 4, 0.72, 0.38
    )
    for axes, row in zip(panels, rows, strict=True):
        curves, epoch = defaultdict(list), 0
        for stage in _results(row)[0].stages:
            for entry in stage.history:
                epoch += 1
                for name, value in entry["losses"].items():
                    curves[entry["phase"], name].append((epoch, value))
            for points in curves.values():
                points.append((epoch, np.nan))
        lines = [
            axes.plot(*np.array(points).T, ".-", lw=0.9, ms=2, color=drawing.look(index)["color"])[
                0
            ]
            for index, points in enumerate(curves.values())
        ]
        names = [
            f"{name} ({phase})" if phase != next(iter(curves))[0] else name
            for phase, name in curves
        ]
        axes.legend(
            lines,
            names,
            loc="upper right",
            fontsize=5.5,
            handlelength=1,
            borderaxespad=0,
            labelspacing=0.15,
        )
        low, high = axes.get_ylim()
        axes.set_ylim(low, low + (high - low) / max(0.3, 1 - 0.115 * len(names)))  # for the legend
        axes.xaxis.set_major_locator(MaxNLocator(3, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(3))
    return figure


def prompts(rows: list[Row]) -> Figure | None:
    """Each prompt's share of the choices of each stage's test images, in the first seed."""
    if not (rows := [row for row in rows if any(r.prompt_usage for r in _results(row)[:1])]):
        return None
    usages = [np.array(_results(row)[0].prompt_usage) for row in rows]
    figure, panels = drawing.panels(rows, ("Prompt", "Stage of the test images"), 3, 0.7, 0.3)
    for axes, usage in zip(panels, usages, strict=True):
        relative = 100 * usage / max(usage.max(), 1e-12)
        image = axes.imshow(
            relative, cmap="Blues", vmin=0, vmax=100, aspect="auto", interpolation="none"
        )
        axes.set_xticks(*drawing.ends(usage.shape[1]))
        axes.set_yticks(*drawing.ends(len(usage)))
    drawing.colour_bar(figure, image, "Use (% of the largest)")
    return figure


def _results(row: Row) -> list[Result]:
    return [run.result for run in row.runs if run.result]
