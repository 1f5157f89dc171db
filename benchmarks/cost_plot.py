"""Final accuracy against time on the small protocol, with every method named.

python benchmarks/cost_plot.py runs/small-protocol docs/figures/cost.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from small_protocol import RECIPES, seconds

OWN, RIVAL, WITH_IMAGES = "#D55E00", "#0072B2", "#777777"
OFFSETS = [
    (x * far, y * far)
    for far in (1, 2, 3)
    for x, y in ((5, 0), (-5, 0), (6, 12), (6, -12), (-6, 12), (-6, -12))
]


def main(runs, file):
    figure = Figure((8, 6), dpi=130, layout="constrained")
    axes, points = figure.subplots(), {}
    for name in sorted(recipe.stem for recipe in RECIPES.iterdir()):
        if (path := Path(runs, name, "results.json")).exists():
            result = json.loads(path.read_text())
            stores = "memory_size" in result["settings"]["hyperparameters"]
            colour = OWN if name.startswith("layered") else WITH_IMAGES if stores else RIVAL
            point = (seconds(result), result["final_accuracy"])
            points[name] = point, colour, axes.plot(*point, "o", color=colour, markersize=4)[0]
    for colour, label in (
        (OWN, "Our own"),
        (RIVAL, "No stored images"),
        (WITH_IMAGES, "Exemplars"),
    ):
        axes.plot([], [], "o", color=colour, markersize=4, label=label)
    axes.set(xscale="log", xlabel="Seconds on two cores", ylabel="Final accuracy (%)")
    axes.set_xticks([20, 50, 100, 200, 500], ["20", "50", "100", "200", "500"])
    axes.set_xlim(right=1000)
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left")
    axes.grid(alpha=0.2)
    figure.draw_without_rendering()
    taken = [mark.get_window_extent() for *_, mark in points.values()]
    for name, (point, colour, _) in points.items():
        for x, y in OFFSETS:  # the first place that is free
            line = {"arrowstyle": "-", "lw": 0.4, "color": colour} if abs(x) > 5 else None
            style = {"ha": "left" if x > 0 else "right", "va": "center", "size": 7, "color": colour}
            text = axes.annotate(name, point, (x, y), textcoords="offset points", **style)
            box = text.get_window_extent()
            text.remove()
            if not box.count_overlaps(taken):
                break
        axes.annotate(name, point, (x, y), textcoords="offset points", arrowprops=line, **style)
        taken.append(box)
    figure.savefig(file)


if __name__ == "__main__":
    main(*sys.argv[1:])
