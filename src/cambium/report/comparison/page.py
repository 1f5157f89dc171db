"""The page of a comparison, with each of its tables and figures as files."""

import base64
import inspect
import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import loky
import matplotlib
from matplotlib.figure import Figure

import cambium
from cambium.errors import CambiumError, some, suggestion
from cambium.report.comparison import figures, runs
from cambium.report.comparison.runs import Comparison, Row, comparisons
from cambium.report.comparison.table import ComparisonTable
from cambium.store.figures import FORMATS, save_figure
from cambium.store.files import inside, write_atomically
from cambium.workers import workers

PAGE = "report.html"
DPI = 250
PARALLEL_ROWS = 30  # in all figures' tables together; for fewer, starting processes does not pay

Draw = Callable[[list[Row]], Figure | None]
FIGURES: dict[str, Draw] = {
    "Accuracy": figures.accuracy,
    "Accuracy matrices": figures.matrices,
    "Forgetting and confusion between stages": figures.forgetting,
    "Most confused classes": figures.confusions,
    "Loss terms": figures.losses,
    "Prompt usage": figures.prompts,
    "Accuracy against cost": figures.cost,
}


@dataclass(frozen=True)
class Section:
    """One table of a report, with its figures."""

    title: str
    folder: Path
    """The folder with its table and figures."""
    markdown: str


@dataclass(frozen=True)
class ComparisonReport:
    """What `write_report` wrote."""

    page: Path
    sections: list[Section]


def write_report(
    *folders: str | os.PathLike[str],
    out: str | os.PathLike[str] = "report",
    baseline: str | None = None,
) -> ComparisonReport:
    """Compare finished runs in one HTML page, with its tables and figures as files.

    Args:
        *folders: Folders to search for runs.
        out: The folder to write to.
        baseline: A method, or a row's full label, to give paired differences from.

    Returns:
        The path of the page, and a section for each table.

    Example:
        ```python
        report = cambium.write_report("runs", out="report", baseline="simplecil")
        print(report.sections[0].markdown)
        ```
    """
    if not (compared := comparisons(runs.find_results(map(Path, folders)))):
        raise CambiumError("Name at least one folder of runs.")
    tables = list(map(ComparisonTable.of, compared, _baselines(compared, baseline)))
    sections = []
    for number, table in enumerate(tables, 1):
        name = re.sub(r"[^a-z0-9]+", "-", table.title.lower())[:60].strip("-")
        sections.append(
            Section(table.title, inside(Path(out), f"{number}-{name}"), table.markdown())
        )
        for suffix, text in (
            ("md", table.markdown()),
            ("tex", table.latex()),
            ("csv", table.csv()),
        ):
            write_atomically(sections[-1].folder / f"table.{suffix}", text.encode())
    work = [
        (draw, each.rows[: figures.MOST_ROWS], section.folder)
        for each, section in zip(compared, sections, strict=True)
        for draw in FIGURES.values()
    ]
    many = sum(len(each.rows[: figures.MOST_ROWS]) + 5 for each in compared) > PARALLEL_ROWS
    with workers(min(loky.cpu_count(), 8), threads=1) if many else nullcontext() as pool:
        drawn = iter(list((pool.map if pool else map)(_draw, *zip(*work, strict=True))))
    shown = [
        [
            (title, inspect.getdoc(draw), svg)
            for title, draw in FIGURES.items()
            if (svg := next(drawn))
        ]
        for _ in sections
    ]
    source = (files(__package__) / "page.html.jinja").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        sections=list(zip(compared, tables, sections, shown, strict=True)),
        most_rows=figures.MOST_ROWS,
        version=cambium.__version__,
    )
    write_atomically(Path(out) / PAGE, page.encode(errors="backslashreplace"))
    return ComparisonReport(Path(out) / PAGE, sections)


def _baselines(compared: list[Comparison], wanted: str | None) -> list[Row | None]:
    """Return each table's baseline row, or None where it lacks that method."""
    chosen: list[Row | None] = []
    for each in compared:
        rows = [row for row in each.rows if row.label == wanted]
        rows = rows or [row for row in each.rows if wanted in (row.name, row.runs[0].method)]
        if len(rows) > 1:
            raise CambiumError(
                f"{wanted} has several rows. Name one: {some([repr(r.label) for r in rows])}."
            )
        chosen.append(rows[0] if rows else None)
    if wanted is not None and not any(chosen):
        labels = [row.label for each in compared for row in each.rows]
        raise CambiumError(f"No row is called {wanted!r}.{suggestion(wanted, labels)}")
    return chosen


def _draw(draw: Draw, rows: list[Row], folder: Path) -> str | None:
    """Save one figure, and return its SVG in base 64: as an image, it cannot act on the page."""
    paths = [folder / f"{draw.__name__}{suffix}" for suffix in FORMATS]
    with matplotlib.rc_context(figures.STYLE):
        figure = draw(rows)
        for path in paths:
            if figure is None:
                path.unlink(missing_ok=True)  # an earlier report's
            else:
                save_figure(figure, path, DPI)
                figure.set_layout_engine(None)  # the first layout serves all formats
    svg = paths[0].with_suffix(".svg")
    return base64.b64encode(svg.read_bytes()).decode() if figure else None
