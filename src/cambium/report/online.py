"""An online run in one figure: performance by task, accuracy over time, and the loss terms."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cambium.experiments.results import Result
from cambium.report import figures, tables

CURVE_PARTS = 10  # of a stage


def save_plot(result: Result, path: Path) -> None:
    online = [stage.online for stage in result.stages if stage.online]
    terms = list(dict.fromkeys(name for each in online for name in each.losses))
    figure = Figure(figsize=(9, 5.6 + 1.7 * len(terms)), layout="constrained")
    bars, accuracy, *panels = figure.subplots(
        2 + len(terms), sharex=True, height_ratios=[1.5, 1.5, *[1] * len(terms)]
    )
    final = result.accuracy_matrix[-1]
    draw_bars(bars, [each.accuracy for each in online], final, "Accuracy (%)", centre=0.5)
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
        axes.set_ylabel(f"Loss: {name}", parse_math=False)
        axes.set_ylim(bottom=0)
    for axes in (accuracy, *panels):
        axes.grid(axis="x", alpha=0.4)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[-1].set(xlabel="Tasks learnt", xlim=(0, len(online) + 0.1))
    figure.axes[-1].xaxis.set_major_locator(MaxNLocator(20, integer=True))
    figure.suptitle(tables.title(result), parse_math=False, fontsize=11, wrap=True)
    figures.save(figure, path)


def draw_bars(
    axes: Axes, online: list[float | None], final: list[float | None], label: str, centre: float
) -> None:
    """Two bars for each task, the first task's around `centre`."""
    for offset, name, values in ((-0.18, "online", online), (0.18, "final", final)):
        heights = np.array(values, float)
        mean = f": {np.nanmean(heights):.1f}" if np.isfinite(heights).any() else ""
        axes.bar(np.arange(len(heights)) + centre + offset, heights, 0.36, label=name + mean)
    axes.set_ylabel(label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", ncols=2, bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0)


def _along_stages(curves: list[list[float]]) -> tuple[np.ndarray, np.ndarray]:
    """Each stage is one unit wide, however long it took."""
    times = [
        index + (np.arange(len(curve)) + 0.5) / max(1, len(curve))
        for index, curve in enumerate(curves)
    ]
    return np.concatenate(times), np.concatenate(curves)
