"""The table of a comparison: its cells, with published figures, as Markdown, LaTeX and CSV."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cambium.experiments.results import FROZEN_BASELINE
from cambium.report.comparison.runs import Comparison, Row, Run
from cambium.store.spreadsheets import as_csv

LOWER_IS_BETTER = ("Forgetting",)
NONE = "–"
LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line's end it would begin an argument
    "*": "{*}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "×": r"$\times$",
    "−": "$-$",
    "–": "--",
    "²": r"$^2$",
}
SIZES = {"cifar100": (100, 50_000, 10_000), "imagenet-r": (200, 24_000, 6_000)}
"""Classes, training images and test images."""


@dataclass(frozen=True)
class Cell:
    """One cell, as it is printed and as numbers."""

    text: str
    values: tuple[str | float | None, ...]
    """The values for the CSV, one for each of its column's `fields`."""
    place: int = 0
    """1 for the best of its column, 2 for the second."""


@dataclass(frozen=True)
class Column:
    """One column. In the CSV it becomes one for each of its `fields`."""

    heading: str
    fields: tuple[str, ...]
    cells: list[Cell]


@dataclass(frozen=True)
class ComparisonTable:
    """The results of one comparison, with its footnotes."""

    title: str
    columns: list[Column]
    notes: list[str]

    @classmethod
    def of(cls, comparison: Comparison, baseline: Row | None) -> "ComparisonTable":
        """Build the table, with paired differences from the baseline if there is one."""
        rows = comparison.rows
        notes = comparison.footnotes
        names = list(dict.fromkeys(name for row in rows for name in row.runs[0].scores))
        marked = {mark: note for note, mark in comparison.marks.items()}
        labels = [Cell(r.label, (r.name, " ".join(marked[m] for m in r.marks))) for r in rows]
        columns = [
            Column("Method", ("method", "differences"), labels),
            Column("Runs", ("runs",), [Cell(str(len(r.runs)), (len(r.runs),)) for r in rows]),
        ]
        if rows[0].runs[0].result:
            columns.append(Column("Exemplars", ("exemplars",), list(map(_exemplars, rows))))
        columns += [_ranked(name, rows) for name in names]
        if baseline:
            columns += [_paired(name, rows, baseline) for name in names[:2]]
            notes.append(f"Δ: the difference from {baseline.label}, seed by seed on shared seeds.")
        if any(papers := [published(row.runs[0]) for row in rows]):
            fields = ("published_average", "published_final", "published_source")
            cells = [
                Cell(f"{p[0]:.2f} / {p[1]:.2f}", p) if p else Cell(NONE, (None,) * 3)
                for p in papers
            ]
            columns.append(Column("Published", fields, cells))
            sources = "; ".join(dict.fromkeys(each.source for each in papers if each))
            notes.append(f"Published: average / final with the authors' settings, from {sources}.")
        others = list(dict.fromkeys(name for row in rows for name in row.other_curves))
        for name in sorted(others, key=lambda name: name == FROZEN_BASELINE):
            columns.append(_other_score(name, rows))
            source = (
                "simplecil on the row's backbone, preprocessing and stages, without training"
                if name == FROZEN_BASELINE
                else "another score that the same runs give"
            )
            notes.append(f"{name}: average / final of {source}.")
        return cls(comparison.title, columns, notes)

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    def markdown(self) -> str:
        styles = ("{}", "**{}**", "<u>{}</u>")
        lines = [[_markdown(column.heading) for column in self.columns]]
        lines += [["---", *["---:"] * (len(self.columns) - 1)]]
        lines += [[styles[c.place].format(_markdown(c.text)) for c in row] for row in self.rows]
        table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        return table + "\n" + "".join(f"- {_markdown(note)}\n" for note in self.notes)

    def latex(self) -> str:
        """Return the table as LaTeX, which needs the package booktabs."""
        styles = ("%s", r"\textbf{%s}", r"\underline{%s}")
        heading = " & ".join(_latex(column.heading) for column in self.columns)
        body = [" & ".join(styles[c.place] % _latex(c.text) for c in row) for row in self.rows]
        return "\n".join([
            r"\begin{table}", r"\centering\small",
            rf"\caption{{{_latex(' '.join([self.title + '.', *self.notes]))}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(self.columns) - 1)}}}",
            r"\toprule", heading + r" \\", r"\midrule", *(line + r" \\" for line in body),
            r"\bottomrule", r"\end{tabular}", r"\end{table}", "",
        ])  # fmt: skip

    def csv(self) -> str:
        heading = [field for column in self.columns for field in column.fields]
        return as_csv([heading, *([v for cell in row for v in cell.values] for row in self.rows)])


def _exemplars(row: Row) -> Cell:
    counts = row.values(lambda run: run.result and run.result.exemplars)
    most = None if np.isnan(counts).any() else int(counts.max())
    return Cell(NONE if most is None else f"{most:,}", (most,))


def _ranked(name: str, rows: list[Row]) -> Column:
    """Return the column of a score. Rows that are equal as printed share a place."""
    values = [row.score(name) for row in rows]
    means = [round(float(each.mean()), 2) for each in values]
    best = sorted({m for m in means if not np.isnan(m)}, reverse=name not in LOWER_IS_BETTER)
    places = dict(zip(best, (1, 2), strict=False)) if len(rows) > 1 else {}
    cells = [
        _spread(each, "", places.get(mean, 0)) for each, mean in zip(values, means, strict=True)
    ]
    return Column(name, (name.lower(), f"{name.lower()}_deviation"), cells)


def _other_score(name: str, rows: list[Row]) -> Column:
    """Return the column of another score, unranked since it may not be a fair prediction."""
    cells = []
    for row in rows:
        if (curves := row.other_curves.get(name)) is None:
            cells.append(Cell(NONE, (None,) * 4))
            continue
        averages = np.ma.masked_invalid(curves).mean(1).filled(np.nan)
        average, final = _spread(averages, ""), _spread(curves[:, -1], "")
        cells.append(Cell(f"{average.text} / {final.text}", average.values + final.values))
    stem = re.sub(r"\W+", "_", name).strip("_")
    endings = ("average", "average_deviation", "final", "final_deviation")
    return Column(name, tuple(f"{stem}_{ending}" for ending in endings), cells)


def _paired(name: str, rows: list[Row], baseline: Row) -> Column:
    """Return the column of differences from the baseline, seed by seed."""
    baseline_scores = dict(
        zip((run.order for run in baseline.runs), baseline.score(name), strict=True)
    )
    cells = []
    for row in rows:
        pairs = zip(row.runs, row.score(name), strict=True)
        differences = [
            score - baseline_scores[run.order]
            for run, score in pairs
            if run.order in baseline_scores
        ]
        cells.append(_spread(np.array([] if row is baseline else differences), "+"))
    field = f"{name.lower()}_difference"
    return Column(f"Δ {name}", (field, f"{field}_deviation"), cells)


def _spread(values: np.ndarray, sign: str, place: int = 0) -> Cell:
    if not len(values) or np.isnan(values).any():
        return Cell(NONE, (None, None))
    mean = float(values.mean())
    deviation = float(values.std(ddof=1)) if len(values) > 1 else None
    text = f"{mean:{sign}.2f}".replace("-", "−") + (
        "" if deviation is None else f" ± {deviation:.2f}"
    )
    return Cell(text, (round(mean, 4), deviation and round(deviation, 4)), place)


def _markdown(text: str) -> str:
    """Escape Markdown. Brackets alone are no link, and an underscore in a word no emphasis."""
    return re.sub(
        r"[\\`*<>|&~$]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split())
    )


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(LATEX))


class Published(NamedTuple):
    """A paper's accuracies."""

    average: float
    final: float
    source: str


def published(run: Run) -> Published | None:
    """Return the published accuracies, if the run follows their protocol."""
    if run.result is None:
        return None
    settings = run.result.settings
    data = settings["data"]
    sizes = settings["stage_sizes"]
    data_name = _plain(Path(data["name"]).name)
    counts = (sum(sizes), data["train_images"], data["test_images"])
    dataset = next((n for n in SIZES if SIZES[n] == counts and _plain(n) in data_name), None)
    if (
        not dataset
        or settings["scenario"] != "class"
        or "boundaries" in settings
        or len(set(sizes)) > 1
    ):
        return None
    from cambium.data.view import NAMED_VIEWS, View

    # Results that do not mention colour profiles come from a release that ignored them.
    view = View(colour_profiles=False).model_dump(mode="json") | settings["view"]
    for table in _tables():
        figures = table.get(dataset, {}).get(run.method)
        if (
            figures
            and table["backbone"] == settings["backbone"]["architecture"]["name"]
            and table.get("stages", 10) == len(sizes)
            and NAMED_VIEWS[table.get("preprocess", "pilot")].model_dump(mode="json") == view
        ):
            return Published(figures[0], figures[1], table["source"])
    return None


@cache
def _tables() -> list[dict[str, Any]]:
    return tomllib.loads((files(__package__) / "published.toml").read_text("utf-8"))["table"]


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
