"""The ultrametric benchmark's plots. Bands are 95% confidence intervals over the repeats."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from cambium.errors import CambiumError
from cambium.experiments.ultrametric import files, scores
from cambium.experiments.ultrametric.options import PlotOptions, Score
from cambium.experiments.ultrametric.scores import Profile
from cambium.experiments.ultrametric.streams import autocorrelation
from cambium.store.figures import save_figure
from cambium.store.files import inside

log = logging.getLogger(__name__)

PLOTS = "plots"
COUNTS = EngFormatter(sep="")
MOST_COLUMNS = 1500  # of time in a picture of the labels
UNITS = {"gap": "points", "mean": "points", "total": "points × examples"}


@dataclass(frozen=True)
class UltrametricReport:
    """The profiles of the streams that one learner has had, on one kind of data."""

    profiles: list[Profile]
    folder: Path
    """The folder with their plots and `scores.json`."""


def plot_ultrametric(folder: str | os.PathLike[str], **options: Any) -> list[UltrametricReport]:
    """Plot every ultrametric run below a folder, whether Cambium or the authors' program made it.

    Args:
        folder: The folder to search. The plots go into its subfolder `plots`.
        **options: The fields of `PlotOptions`: `score` and `relative_to`.

    Returns:
        A report for each learner and kind of data.

    Example:
        ```python
        for report in cambium.plot_ultrametric("Results", score="aligned-mean"):
            print(report.folder)
        ```
    """
    return plot_runs(Path(folder), PlotOptions.parse(options, "Plotting alone"), None)


def plot_runs(root: Path, options: PlotOptions, only: str | None) -> list[UltrametricReport]:
    """Score and plot the runs below `root`: all families, or the one that `only` names."""
    runs = files.find_runs(root)
    if not runs:
        raise CambiumError(f"There is no run of the ultrametric benchmark in {root}.")
    several_depths = len({str(run.parameters.get("Tree Depth")) for run in runs}) > 1
    families = scores.profiles(run for run in runs if several_depths or only in (None, run.family))
    reports = [
        UltrametricReport(families[name], inside(root, Path(PLOTS, name)))
        for name in ([only] if only else families)
    ]
    for report in reports:
        files.save_file(report.folder / "scores.json", list(map(_plain, report.profiles)))
        save_all(report.profiles, options, report.folder)
    if several_depths:
        save_depths(families, options.score, inside(root, PLOTS) / "depths.png")
    return reports


def _plain(profile: Profile) -> dict[str, Any]:
    values = {
        name: {block: asdict(value) for block, value in by_block.items()}
        for name, by_block in profile.scores.items()
    }
    return {"stream": profile.stream, "runs": [str(run.path) for run in profile.runs], **values}


def save_all(profiles: list[Profile], options: PlotOptions, folder: Path) -> None:
    """Write the plots of one family's streams."""
    save_figure(_labels(profiles), folder / "labels.png")
    save_figure(_accuracy(profiles), folder / "accuracy.png")
    if scored := [profile for profile in profiles if profile.scores["gap"]]:
        save_figure(_forgetting(scored), folder / "forgetting.png")
        save_figure(_profile(scored, options), folder / "profile.png")


def _panels(profiles: Sequence[Profile], rows: int, legend: bool = True) -> tuple[Figure, Any]:
    """Make a column for each stream. Margins are fixed: solving for them is slower than drawing."""
    width, height = 4.6 * len(profiles) + 1.8, 2.6 * rows + 1.1
    figure = Figure(figsize=(width, height))
    right = 1 - (1.5 if legend else 0.25) / width
    margins = {
        "left": 0.75 / width,
        "right": right,
        "bottom": 0.55 / height,
        "top": 1 - 0.4 / height,
    }
    panels = figure.subplots(
        rows,
        len(profiles),
        squeeze=False,
        sharey="row",
        gridspec_kw=margins | {"wspace": 0.08, "hspace": 0.3},
    )
    for axes, profile in zip(panels[0], profiles, strict=True):
        axes.set_title(profile.stream, parse_math=False, fontsize=11, y=1)
    for axes in panels.flat:
        axes.xaxis.set_major_formatter(COUNTS)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _band(axes: Axes, x: Any, mean: Any, margin: Any, **style: Any) -> None:
    (line,) = axes.plot(x, mean, **style)
    if np.any(margin):
        axes.fill_between(
            x, mean - margin, mean + margin, color=line.get_color(), alpha=0.15, linewidth=0
        )


def _styles(profiles: Sequence[Profile]) -> dict[int, dict[str, Any]]:
    blocks = sorted({block for profile in profiles for block in profile.blocks} - {0})
    colours = colormaps["viridis"](np.linspace(0.9, 0.1, len(blocks)))
    styles: dict[int, dict[str, Any]] = {
        block: {"color": colour, "linewidth": 1.1, "label": f"blocks of {block:,}"}
        for block, colour in zip(blocks, colours, strict=True)
    }
    return styles | {0: {"color": "crimson", "linewidth": 1.3, "label": "original"}}


def _legend(figure: Figure, panels: Any) -> None:
    lines = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(
        lines.values(), lines, loc="center right", frameon=False, fontsize=8, handlelength=1.2
    )


def _labels(profiles: list[Profile]) -> Figure:
    """Draw where each stream's first repeat is, and what it has seen so far."""
    figure, panels = _panels(profiles, 2, legend=False)
    for (now, so_far), profile in zip(panels.T, profiles, strict=True):
        labels, leaves = profile.runs[0].labels, profile.runs[0].leaves
        columns = min(MOST_COLUMNS, len(labels))
        cells = labels * columns + np.arange(len(labels)) * columns // len(labels)
        counts = np.bincount(cells, minlength=leaves * columns).reshape(leaves, columns)
        style = {
            "aspect": "auto",
            "origin": "lower",
            "extent": (0, len(labels), -0.5, leaves - 0.5),
        }
        now.imshow(counts, cmap="Greys", vmin=0, interpolation="nearest", **style)
        shares = counts.cumsum(1) / counts.cumsum(1).sum(0)
        so_far.imshow(
            shares, cmap="Blues", vmin=0, vmax=min(1, 3 / leaves), interpolation="nearest", **style
        )
        so_far.set_xlabel("Examples")
    panels[0, 0].set_ylabel("Label")
    panels[1, 0].set_ylabel("Label (dark: its share so far)")
    return figure


def _accuracy(profiles: list[Profile]) -> Figure:
    """Draw the test accuracy over time, for each block size."""
    uniform = [profile for profile in profiles if profile.runs[0].kind == "uniform"]
    shown = [profile for profile in profiles if profile.runs[0].kind != "uniform"] or uniform
    figure, (panels,) = _panels(shown, 1)
    styles = _styles(shown)
    for axes, profile in zip(panels, shown, strict=True):
        for block in [*profile.blocks[1:], 0]:
            runs = [run for run in profile.runs if block in run.accuracy]
            _band(
                axes,
                runs[0].times,
                *scores.estimate([run.accuracy[block] for run in runs]),
                **styles[block],
            )
        for other in uniform if shown is not uniform else ():
            estimate = scores.estimate([run.accuracy[0] for run in other.runs])
            _band(
                axes,
                other.runs[0].times,
                *estimate,
                color="black",
                linestyle=":",
                label="uniform stream",
            )
        axes.set(xlabel="Examples", ylim=(0, 102), yticks=range(0, 101, 25))
    panels[0].set_ylabel("Test accuracy (%)")
    _legend(figure, panels)
    return figure


def _forgetting(profiles: list[Profile]) -> Figure:
    """Draw the gap to the full shuffle over time, for each block size."""
    figure, panels = _panels(profiles, 2)
    styles = _styles(profiles)
    for (raw, aligned), profile in zip(panels.T, profiles, strict=True):
        for block in [*profile.blocks[2:], 0]:
            pairs = zip(profile.runs, profile.explored, strict=True)
            histories = [
                (scores.gap_history(run, block), k)
                for run, k in pairs
                if {1, block} <= set(run.accuracy)
            ]
            times = profile.runs[0].times[1:]
            _band(raw, times, *scores.estimate([gaps for gaps, _ in histories]), **styles[block])
            if tails := [gaps[k:] for gaps, k in histories if k is not None]:
                length = min(map(len, tails))
                _band(
                    aligned,
                    times[:length],
                    *scores.estimate([t[:length] for t in tails]),
                    **styles[block],
                )
        raw.set_xlabel("Examples")
        aligned.set_xlabel("Examples since every label has come")
    for axes in panels[:, 0]:
        axes.set_ylabel("Points below the full shuffle")
    _legend(figure, panels[0])
    return figure


def _profile(profiles: list[Profile], options: PlotOptions) -> Figure:
    """Draw the score against the block size, with the autocorrelation of the labels."""
    figure = Figure(figsize=(7.2, 4.4))
    axes = figure.subplots(gridspec_kw={"left": 0.11, "right": 0.9, "bottom": 0.12, "top": 0.8})
    twin = axes.twinx()
    name = options.score
    control = next((p for p in profiles if p.runs[0].kind == "random_blocks2"), None)
    for index, profile in enumerate(profiles):
        values = dict(profile.scores[name])
        colour = f"C{index}"
        base = {"original": profile, "random_blocks2": control, None: profile}[options.relative_to]
        whole = base.scores[name].get(0) if base else None
        unit = (whole.mean if whole else 0) if options.relative_to else 1
        if 0 not in values or not unit:
            log.warning("%s has no score %r, or nothing to divide it by.", profile.stream, name)
            continue
        axes.axhline(values.pop(0).mean / unit, color=colour, linewidth=0.9, linestyle="--")
        mean, margin = (
            np.array([(v.mean, v.margin) for v in values.values()]).reshape(-1, 2).T / unit
        )
        _band(
            axes,
            list(values),
            mean,
            margin,
            color=colour,
            marker="o",
            markersize=4,
            label=profile.stream,
        )
        # Even lags only: a walk that must move cannot be back after one step.
        longest = min(len(profile.runs[0].labels) / 4, max(values, default=2))
        lags = 2 * np.unique(np.geomspace(1, max(1, longest / 2), 50).astype(int))
        correlation = scores.estimate([autocorrelation(run.labels, lags) for run in profile.runs])
        twin.plot(lags, correlation.mean, color=colour, linewidth=1.2, linestyle=":")
    units = (
        f"share of {options.relative_to}'s"
        if options.relative_to
        else UNITS[name.rpartition("-")[2]]
    )
    axes.set(xscale="log", xlabel="Block size, or lag", ylabel=f"Forgetting: {name} ({units})")
    axes.set_ylim(bottom=0)
    twin.set(ylabel="Autocorrelation: chance of the same label", ylim=(0, None))
    axes.xaxis.set_major_formatter(COUNTS)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.plot([], [], color="grey", linewidth=0.9, linestyle="--", label="unshuffled")
    axes.plot([], [], color="grey", linewidth=1.2, linestyle=":", label="autocorrelation")
    legend = figure.legend(loc="upper center", ncols=2, frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def save_depths(families: dict[str, list[Profile]], score: Score, path: Path) -> None:
    """Plot the unshuffled stream's score and its profile's inverse steepness, by depth."""
    scored = [
        (name, p) for name, profiles in families.items() for p in profiles if 0 in p.scores[score]
    ]
    scored.sort(key=lambda pair: (pair[1].runs[0].parameters["Tree Depth"], pair[0]))
    if not scored:
        return
    figure = Figure(figsize=(11, 1.6 + 0.55 * len(scored)), layout="constrained")
    forgetting, widths = figure.subplots(1, 2, sharey=True)
    kinds = sorted(
        {p.runs[0].kind for _, p in scored}, key=lambda kind: (kind != "ultrametric", kind)
    )
    colours = [f"C{kinds.index(p.runs[0].kind)}" for _, p in scored]
    rows = range(len(scored))
    values = [p.scores[score][0] for _, p in scored]
    forgetting.barh(rows, [v.mean for v in values], xerr=[v.margin for v in values], color=colours)
    widths.barh(rows, [p.inverse_steepness(score) or 0 for _, p in scored], color=colours)
    names = [
        f"Depth {p.runs[0].parameters['Tree Depth']}: {p.stream}\n{name}" for name, p in scored
    ]
    forgetting.set_yticks(rows, names, parse_math=False, fontsize=8)
    forgetting.invert_yaxis()
    forgetting.set(
        xlabel=f"Forgetting unshuffled: {score} ({UNITS[score.rpartition('-')[2]]})", xlim=(0, None)
    )
    widths.set_xlabel("Inverse steepness of the profile (examples)")
    save_figure(figure, path)
