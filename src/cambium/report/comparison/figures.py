"""The figures of a comparison.

Each public function draws one, or returns None if it has nothing to show. Its name names the
figure's files, and its docstring is the caption on the page.
"""

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from cambium.experiments.results import FROZEN_BASELINE, Result
from cambium.report.comparison.runs import Row
from cambium.report.plots import shortened

MOST_ROWS = 24  # in a figure; the table has all
WIDTH = 7.0  # inches: two columns of a paper
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "text.parse_math": False,  # a name may have dollar signs
    "pdf.fonttype": 42,  # publishers refuse type 3
    "svg.hashsalt": "cambium",
}
# Okabe and Ito's colours, which readers with any colour vision tell apart, with a darker yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222", "#8C8C00")
MARKERS, DASHES = "os^Dv<>PX*h", ("-", "--", ":")
MARKED_STAGES = 12
OTHER_MARKERS = "x+12"
MOST_PAIRS = 15


def _line_style(index: int) -> dict[str, Any]:
    """Return the colour, marker and dashes of a row."""
    turn, colour = divmod(index, len(COLOURS))
    marker, dashes = MARKERS[index % len(MARKERS)], DASHES[turn % len(DASHES)]
    return {"color": COLOURS[colour], "marker": marker, "linestyle": dashes, "markersize": 3.5}


def _row_label(row: Row, width: int = 34) -> str:
    """Return a row's label. Its marks stay, however long the name."""
    marks = row.label[len(row.name) :]
    return (
        row.name
        if len(row.name) <= width
        else f"{row.name[: width // 2]}…{row.name[-width // 2 :]}"
    ) + marks


def _add_legend(
    figure: Figure, looks: list[dict[str, Any]], labels: list[str], where: str, **options: Any
) -> None:
    handles = [Line2D([], [], **each) for each in looks]
    figure.legend(handles, labels, loc=f"outside {where}", **options)  # type: ignore[call-overload]


def _panel_grid(
    rows: list[Row], labels: tuple[str, str], most_across: int, shape: float, gap: float = 0.15
) -> tuple[Figure, list[Axes]]:
    """Make a titled panel for each row. It is laid out by hand: a solver takes seconds for 20."""
    across = min(len(rows), most_across)
    down = math.ceil(len(rows) / across)
    left, right, below = 0.55, 0.75, 0.3
    width = min(2.4, (WIDTH - left - right - gap * (across - 1)) / across)
    titles = [textwrap.wrap(_row_label(row), int(15 * width)) for row in rows]
    above, height = 0.28 + 0.13 * max(map(len, titles)), shape * width
    size = (
        left + right + across * (width + gap) - gap,
        below + 0.15 + down * (height + above) - 0.15,
    )
    figure = Figure(figsize=size)
    panels = []
    for index, title in enumerate(titles):
        row, column = divmod(index, across)
        x, y = left + column * (width + gap), below + 0.15 + (down - 1 - row) * (height + above)
        axes = figure.add_axes((x / size[0], y / size[1], width / size[0], height / size[1]))
        axes.set_title("\n".join(title), y=1, pad=3)
        axes.tick_params(labelsize=6.5, length=2, pad=1.5)
        panels.append(axes)
    figure.text(0.5, 0.08 / size[1], labels[0], ha="center", va="bottom")
    figure.text(0.08 / size[0], 0.5, labels[1], va="center", rotation=90)
    return figure, panels


def _add_colour_bar(figure: Figure, image: Any, title: str) -> None:
    """Add a colour bar in the margin that `_panel_grid` leaves."""
    width, height = figure.get_size_inches()
    length = min(0.55, 2 / height)
    place = (1 - 0.62 / width, 0.53 - length / 2, 0.1 / width, length)
    figure.colorbar(image, figure.add_axes(place), label=title)


def _end_ticks(count: int) -> tuple[list[int], list[str]]:
    """Return ticks for the first and the last of so many cells, counted from 1."""
    places = sorted({0, count - 1})
    return places, [str(place + 1) for place in places]


def _deviation(values: np.ndarray) -> np.ndarray:
    return values.std(0, ddof=1) if len(values) > 1 else np.zeros(values.shape[1:])


def _curves(rows: list[Row]) -> list[tuple[str, np.ndarray, dict[str, Any]]]:
    """Return each row's label, (runs, stages) accuracies and style, then its other scores'.

    A frozen baseline that several rows share comes once, at the end.
    """
    curves = []
    baselines: dict[bytes, tuple[Row, np.ndarray]] = {}
    for index, row in enumerate(rows):
        curves.append((_row_label(row), row.values(lambda run: run.curve), _line_style(index)))
        others = row.other_curves
        if (frozen := others.pop(FROZEN_BASELINE, None)) is not None:
            baselines.setdefault(frozen.tobytes(), (row, frozen))
        for (name, values), marker in zip(others.items(), cycle(OTHER_MARKERS)):
            style = _line_style(index) | {"linestyle": "-.", "marker": marker}
            curves.append((f"{_row_label(row, 22)}, {shortened(name)}", values, style))
    for (row, values), marker in zip(baselines.values(), cycle(OTHER_MARKERS)):
        name = FROZEN_BASELINE + (f" of {_row_label(row, 22)}" if len(baselines) > 1 else "")
        curves.append(
            (name, values, _line_style(0) | {"color": "grey", "linestyle": "-.", "marker": marker})
        )
    return curves


def accuracy(rows: list[Row]) -> Figure:
    """Plot the accuracy after each stage, with bands of one deviation over the seeds."""
    first = rows[0].runs[0]
    curves = _curves(rows)
    figure = Figure((WIDTH, max(3.2, 0.17 * len(curves) + 0.4)), layout="constrained")
    axes = figure.subplots()
    labels = []
    for index, (name, values, style) in enumerate(curves):
        mean, spread, depth = values.mean(0), _deviation(values), 3 - index / len(curves)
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
    _add_legend(figure, looks, labels, "right upper", handlelength=2.8, labelspacing=0.35)
    return figure


def matrices(rows: list[Row]) -> Figure:
    """Plot the accuracy on each stage (across) after each stage (down), over the seeds."""
    first = rows[0].runs[0]
    means = [row.values(lambda run: run.matrix).mean(0) for row in rows]
    figure, panels = _panel_grid(rows, ("Stage tested", "After stage"), 6, 1, gap=0.22)
    low, high = 10 * np.floor(np.nanmin(means) / 10.01), 10 * np.ceil(np.nanmax(means) / 10)
    for axes, mean in zip(panels, means, strict=True):
        image = axes.imshow(mean, cmap="viridis", vmin=low, vmax=high, interpolation="none")
        axes.set_xticks(*_end_ticks(len(mean)))
        axes.set_yticks(*_end_ticks(len(mean)))
    _add_colour_bar(figure, image, first.units[1])
    return figure


def forgetting(rows: list[Row]) -> Figure | None:
    """Plot what earlier stages lost from their best, and the images given to another stage."""
    strays = [
        row.values(lambda run: run.result and run.result.inter_task_confusion) for row in rows
    ]
    measures = {"Forgetting (points)": [row.score("Forgetting") for row in rows]}
    measures["Inter-task confusion (%)"] = strays
    measures = {name: v for name, v in measures.items() if not np.isnan(np.concatenate(v)).all()}
    if not measures or len(rows[0].runs[0].seen) < 2:
        return None
    figure = Figure((WIDTH, 0.8 + 0.17 * len(rows)), layout="constrained")
    places = range(len(rows))
    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for axes, (name, values) in zip(panels, measures.items(), strict=True):
        means, spreads = [v.mean() for v in values], np.array([_deviation(v) for v in values])
        errors = spreads if spreads.any() else None
        bars = axes.barh(places, means, 0.7, xerr=errors, color=COLOURS[0], error_kw={"lw": 0.7})
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=6.5)
        axes.set_xlabel(name)
        axes.margins(x=0.1)
        axes.grid(axis="x")
    panels[0].set_yticks(places, list(map(_row_label, rows)))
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
    looks = [
        _line_style(index) | {"linestyle": "", "markersize": 5.5} for index in range(len(rows))
    ]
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
    names = [_row_label(row, 22) for row in rows]
    names += [f"{_row_label(rows[index], 12)}, {shortened(name)}" for index, name, _, _ in others]
    looks += [style for *_, style in others]
    _add_legend(figure, looks, names, "lower center", ncols=4)
    return figure


def _was_cached(result: Result | None) -> bool:
    """Return whether a run used cached features. Otherwise it encodes every test image."""
    assert result is not None
    cached = result.settings["machine"]["cache"]
    return cached and result.images_encoded < result.stages[-1].test_images


def confusions(rows: list[Row]) -> Figure | None:
    """Plot the commonest mistakes at the end: test images of one class given to another."""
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
    names = [_row_label(row, 24) for row, _ in shown]
    size = (
        min(WIDTH, 3.2 + 0.4 * len(shown)),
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
    """Plot each loss term's mean in every epoch of the first seed, with a line for each stage."""
    if not (rows := [r for r in rows if any(s.history for x in _results(r)[:1] for s in x.stages)]):
        return None
    figure, panels = _panel_grid(rows, ("Epoch, counted through all stages", "Loss"), 4, 0.72, 0.38)
    for axes, row in zip(panels, rows, strict=True):
        curves = defaultdict(list)
        epoch = 0
        for stage in _results(row)[0].stages:
            for entry in stage.history:
                epoch += 1
                for name, value in entry["losses"].items():
                    curves[entry["phase"], name].append((epoch, value))
            for points in curves.values():
                points.append((epoch, np.nan))
        lines = []
        for points, colour in zip(curves.values(), cycle(COLOURS)):
            lines += axes.plot(*np.array(points).T, ".-", lw=0.9, ms=2, color=colour)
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
    """Plot each prompt's share of the choices of each stage's test images, in the first seed."""
    if not (rows := [row for row in rows if any(r.prompt_usage for r in _results(row)[:1])]):
        return None
    usages = [np.array(_results(row)[0].prompt_usage) for row in rows]
    figure, panels = _panel_grid(rows, ("Prompt", "Stage of the test images"), 3, 0.7, 0.3)
    for axes, usage in zip(panels, usages, strict=True):
        relative = 100 * usage / max(usage.max(), 1e-12)
        image = axes.imshow(
            relative, cmap="Blues", vmin=0, vmax=100, aspect="auto", interpolation="none"
        )
        axes.set_xticks(*_end_ticks(usage.shape[1]))
        axes.set_yticks(*_end_ticks(len(usage)))
    _add_colour_bar(figure, image, "Use (% of the largest)")
    return figure


def _results(row: Row) -> list[Result]:
    return [run.result for run in row.runs if run.result]
