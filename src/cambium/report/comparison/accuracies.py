"""Figures of how well each row does, and at what cost. Each is None if it has nothing to show."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from cambium.experiments.results import FROZEN_BASELINE, Result
from cambium.report.comparison import drawing
from cambium.report.comparison.drawing import WIDTH, deviation, label, look
from cambium.report.comparison.grouping import Row
from cambium.report.figures import shortened

MARKED_STAGES = 12
OTHER_MARKERS = "x+12"


def _curves(rows: list[Row]) -> list[tuple[str, np.ndarray, dict[str, Any]]]:
    """Each row's label, (runs, stages) accuracies and look; then the same for its other scores.

    A frozen baseline that several rows share comes once, at the end.
    """
    curves = []
    baselines: dict[bytes, tuple[Row, np.ndarray]] = {}
    for index, row in enumerate(rows):
        curves.append((label(row), row.values(lambda run: run.curve), look(index)))
        others = row.other_curves
        if (frozen := others.pop(FROZEN_BASELINE, None)) is not None:
            baselines.setdefault(frozen.tobytes(), (row, frozen))
        for (name, values), marker in zip(others.items(), cycle(OTHER_MARKERS)):
            style = look(index) | {"linestyle": "-.", "marker": marker}
            curves.append((f"{label(row, 22)}, {shortened(name)}", values, style))
    for (row, values), marker in zip(baselines.values(), cycle(OTHER_MARKERS)):
        name = FROZEN_BASELINE + (f" of {label(row, 22)}" if len(baselines) > 1 else "")
        curves.append(
            (name, values, look(0) | {"color": "grey", "linestyle": "-.", "marker": marker})
        )
    return curves


def accuracy(rows: list[Row]) -> Figure:
    """After each stage, on all that has been seen. Bands are ± one deviation over the seeds."""
    first, curves = rows[0].runs[0], _curves(rows)
    figure = Figure((WIDTH, max(3.2, 0.17 * len(curves) + 0.4)), layout="constrained")
    axes, labels = figure.subplots(), []
    for index, (name, values, style) in enumerate(curves):
        mean, spread, depth = values.mean(0), deviation(values), 3 - index / len(curves)
        every = -(-len(mean) // MARKED_STAGES)
        axes.plot(first.seen, mean, linewidth=1.1, markevery=every, zorder=depth, **style)
        if spread.any():
            band = {"color": style["color"], "alpha": 0.15 if len(rows) < 10 else 0.08}
            axes.fill_between(first.seen, mean - spread, mean + spread, linewidth=0, **band)
        labels.append(f"{mean[-1]:.1f}  {name}")
    axes.set(xlabel=first.units[0], ylabel=first.units[1])
    if len(first.seen) <= MARKED_STAGES:
        axes.set_xticks(first.seen)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if first.result:
        axes.set_ylim(max(0, axes.get_ylim()[0]), min(100.5, axes.get_ylim()[1]))
    axes.grid()
    looks = [style for _, _, style in curves]
    drawing.legend(figure, looks, labels, "right upper", handlelength=2.8, labelspacing=0.35)
    return figure


def matrices(rows: list[Row]) -> Figure:
    """On each stage's test data (across) after each stage (down), as a mean over the seeds."""
    first, means = rows[0].runs[0], [row.values(lambda run: run.matrix).mean(0) for row in rows]
    figure, panels = drawing.panels(rows, ("Stage tested", "After stage"), 6, 1, gap=0.22)
    low, high = 10 * np.floor(np.nanmin(means) / 10.01), 10 * np.ceil(np.nanmax(means) / 10)
    for axes, mean in zip(panels, means, strict=True):
        image = axes.imshow(mean, cmap="viridis", vmin=low, vmax=high, interpolation="none")
        axes.set_xticks(*drawing.ends(len(mean)))
        axes.set_yticks(*drawing.ends(len(mean)))
    drawing.colour_bar(figure, image, first.units[1])
    return figure


def forgetting(rows: list[Row]) -> Figure | None:
    """What earlier stages lost from their best, and the test images given to another stage."""
    strays = [
        row.values(lambda run: run.result and run.result.inter_task_confusion) for row in rows
    ]
    measures = {"Forgetting (points)": [row.score("Forgetting") for row in rows]}
    measures["Inter-task confusion (%)"] = strays
    measures = {name: v for name, v in measures.items() if not np.isnan(np.concatenate(v)).all()}
    if not measures or len(rows[0].runs[0].seen) < 2:
        return None
    figure, places = Figure((WIDTH, 0.8 + 0.17 * len(rows)), layout="constrained"), range(len(rows))
    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for axes, (name, values) in zip(panels, measures.items(), strict=True):
        means, spreads = [v.mean() for v in values], np.array([deviation(v) for v in values])
        errors = spreads if spreads.any() else None
        bars = axes.barh(
            places, means, 0.7, xerr=errors, color=drawing.COLOURS[0], error_kw={"lw": 0.7}
        )
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=6.5)
        axes.set_xlabel(name)
        axes.margins(x=0.1)
        axes.grid(axis="x")
    panels[0].set_yticks(places, list(map(label, rows)))
    panels[0].set_ylim(len(rows) - 0.4, -0.6)
    return figure


def cost(rows: list[Row]) -> Figure | None:
    """Final accuracy against cost. A hollow mark's time leaves out features that were cached."""
    if rows[0].runs[0].result is None:
        return None
    costs: dict[str, Callable[[Any], Any]] = {
        "Time (s)": lambda run: run.result.seconds,
        "Trained parameters": lambda run: run.result.parameters,
        "Stored bytes": lambda run: run.result.stored_bytes,
    }
    means = {name: np.array([row.values(of).mean() for row in rows]) for name, of in costs.items()}
    means = {name: values for name, values in means.items() if (values > 0).any()}
    figure = Figure((WIDTH, 2.9 + 0.16 * -(-len(rows) // 4)), layout="constrained")
    panels = figure.subplots(1, len(means), sharey=True, squeeze=False)[0]
    looks = [look(index) | {"linestyle": "", "markersize": 5.5} for index in range(len(rows))]
    # A method's other scores come at the same cost as its prediction.
    others = [
        (index, name, curves[:, -1].mean(), looks[index] | {"marker": marker})
        for index, row in enumerate(rows)
        for (name, curves), marker in zip(row.other_curves.items(), cycle(OTHER_MARKERS))
        if name != FROZEN_BASELINE
    ]
    for axes, (name, values) in zip(panels, means.items(), strict=True):
        least, most = values[values > 0].min(), np.nanmax(values)
        for index, row in enumerate(rows):
            style = looks[index] | {"clip_on": False}
            if name.startswith("Time") and any(_was_cached(run.result) for run in row.runs):
                style["markerfacecolor"] = "none"
            axes.plot(values[index], row.score("Final").mean(), **style)
        for index, _, final, style in others:
            axes.plot(values[index], final, clip_on=False, **style)
        axes.set_xscale("log")
        axes.set_xlim(least / 1.5, most * 1.5)
        steps = (1,) if most > 30 * least else (1, 2, 5)
        axes.xaxis.set_major_locator(LogLocator(subs=steps, numticks=5))
        if (values == 0).any():
            decades = 10.0 ** np.arange(np.floor(np.log10(least)), np.log10(most) + 0.1)
            axes.set_xscale("symlog", linthresh=decades[0])
            axes.set(
                xticks=[0, *decades[:: -(-len(decades) // 4)]], xlim=(-decades[0] / 4, most * 1.5)
            )
        plain = FuncFormatter(lambda value, _: f"{value:g}")
        axes.xaxis.set_major_formatter(plain if name.startswith("Time") else EngFormatter(sep=""))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel(name)
        axes.grid()
    panels[0].set_ylabel("Final accuracy (%)")
    names = [label(row, 22) for row in rows]
    names += [f"{label(rows[index], 12)}, {shortened(name)}" for index, name, _, _ in others]
    looks += [style for *_, style in others]
    drawing.legend(figure, looks, names, "lower center", ncols=4)
    return figure


def _was_cached(result: Result | None) -> bool:
    """A run that computes all its features encodes at least its test images."""
    assert result is not None
    cached = result.settings["machine"]["cache"]
    return cached and result.images_encoded < result.stages[-1].test_images
