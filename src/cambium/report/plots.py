"""Figures, drawn without pyplot so that no display or global state is involved."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cambium.experiments.results import Result
from cambium.store.files import replacing

MARKED_STAGES = 25


def save_accuracy_plot(result: Result, path: Path) -> None:
    """Top-1 accuracy against the number of classes seen. The suffix decides the format."""
    stages, settings = result.stages, result.settings
    seen = [stage.seen for stage in stages]
    thin = {"linewidth": 1, "markersize": 3}
    curves = [
        ("all classes", [stage.top1 for stage in stages], {"linewidth": 2.2, "zorder": 3}),
        ("old classes", [stage.old for stage in stages], thin | {"linestyle": "--"}),
        ("new classes", [stage.new for stage in stages], thin | {"linestyle": ":"}),
        *((h, [stage.other_heads.get(h) for stage in stages], thin) for h in result.other_heads),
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
    axes.set(xlabel="Classes seen", ylabel="Top-1 accuracy (%)")
    axes.set_ylim(max(-1, axes.get_ylim()[0]), min(101, axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    with replacing(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:], dpi=150)
