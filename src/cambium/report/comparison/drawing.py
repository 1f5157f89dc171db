"""What a comparison's figures share: their style, each row's look, and grids of small panels."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cambium.report.comparison.grouping import Row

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


def look(index: int) -> dict[str, Any]:
    turn, colour = divmod(index, len(COLOURS))
    marker, dashes = MARKERS[index % len(MARKERS)], DASHES[turn % len(DASHES)]
    return {"color": COLOURS[colour], "marker": marker, "linestyle": dashes, "markersize": 3.5}


def label(row: Row, width: int = 34) -> str:
    """The marks stay, however long the name."""
    marks = row.label[len(row.name) :]
    return (
        row.name
        if len(row.name) <= width
        else f"{row.name[: width // 2]}…{row.name[-width // 2 :]}"
    ) + marks


def legend(
    figure: Figure, looks: list[dict[str, Any]], labels: list[str], where: str, **options: Any
) -> None:
    handles = [Line2D([], [], **each) for each in looks]
    figure.legend(handles, labels, loc=f"outside {where}", **options)  # type: ignore[call-overload]


def panels(
    rows: list[Row], labels: tuple[str, str], most_across: int, shape: float, gap: float = 0.15
) -> tuple[Figure, list[Axes]]:
    """One titled panel for each row. It is laid out by hand: a solver takes seconds for twenty."""
    across = min(len(rows), most_across)
    down, (left, right, below) = math.ceil(len(rows) / across), (0.55, 0.75, 0.3)
    width = min(2.4, (WIDTH - left - right - gap * (across - 1)) / across)
    titles = [textwrap.wrap(label(row), int(15 * width)) for row in rows]
    above, height = 0.28 + 0.13 * max(map(len, titles)), shape * width
    size = (
        left + right + across * (width + gap) - gap,
        below + 0.15 + down * (height + above) - 0.15,
    )
    figure, found = Figure(figsize=size), []
    for index, title in enumerate(titles):
        row, column = divmod(index, across)
        x, y = left + column * (width + gap), below + 0.15 + (down - 1 - row) * (height + above)
        axes = figure.add_axes((x / size[0], y / size[1], width / size[0], height / size[1]))
        axes.set_title("\n".join(title), y=1, pad=3)
        axes.tick_params(labelsize=6.5, length=2, pad=1.5)
        found.append(axes)
    figure.text(0.5, 0.08 / size[1], labels[0], ha="center", va="bottom")
    figure.text(0.08 / size[0], 0.5, labels[1], va="center", rotation=90)
    return figure, found


def colour_bar(figure: Figure, image: Any, title: str) -> None:
    """In the margin that `panels` leaves."""
    width, height = figure.get_size_inches()
    length = min(0.55, 2 / height)
    place = (1 - 0.62 / width, 0.53 - length / 2, 0.1 / width, length)
    figure.colorbar(image, figure.add_axes(place), label=title)


def ends(count: int) -> tuple[list[int], list[str]]:
    """Ticks for the first and the last of so many cells, counted from 1."""
    places = sorted({0, count - 1})
    return places, [str(place + 1) for place in places]


def deviation(values: np.ndarray) -> np.ndarray:
    return values.std(0, ddof=1) if len(values) > 1 else np.zeros(values.shape[1:])
