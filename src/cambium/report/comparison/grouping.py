"""Which runs share a table and a row, on which seeds, and where that is not fair."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from string import ascii_lowercase
from typing import Any, TypeVar

import numpy as np

from cambium.errors import counted, printable, some
from cambium.report.comparison.runs import Run

Key = TypeVar("Key", bound=Hashable)


@dataclass
class Row:
    """One method with one set of settings, once for each seed."""

    runs: list[Run]
    name: str = ""
    marks: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.name + (f" [{','.join(self.marks)}]" if self.marks else "")

    @property
    def orders(self) -> frozenset[Any]:
        return frozenset(run.order for run in self.runs)

    @property
    def other_curves(self) -> dict[str, np.ndarray]:
        """(runs, stages) for each of the other scores that all of its runs have."""
        curves = [run.result.other_curves() if run.result else {} for run in self.runs]
        shared = [name for name in curves[0] if all(name in each for each in curves)]
        return {name: np.array([each[name] for each in curves], float) for name in shared}

    def values(self, of: Callable[[Run], Any]) -> np.ndarray:
        """The runs along the first axis; NaN for what is undefined."""
        return np.array([of(run) for run in self.runs], float)

    def score(self, name: str) -> np.ndarray:
        return self.values(lambda run: run.scores.get(name))


@dataclass
class Comparison:
    title: str
    rows: list[Row]
    """The best final score first."""
    notes: list[str] = field(default_factory=list)
    marks: dict[str, str] = field(default_factory=dict)
    """The letter of each note that applies to some rows only."""

    def mark(self, row: Row, note: str) -> None:
        turn, place = divmod(len(self.marks), len(ascii_lowercase))
        row.marks.append(self.marks.setdefault(note, ascii_lowercase[place] * (turn + 1)))

    @property
    def footnotes(self) -> list[str]:
        return list(
            map(printable, self.notes + [f"[{m}] {note}" for note, m in self.marks.items()])
        )


def comparisons(runs: Iterable[Run]) -> list[Comparison]:
    """The table with the most runs first."""
    groups = sorted(_grouped(runs, lambda run: run.protocol).values(), key=len, reverse=True)
    titles = Counter(group[0].title for group in groups)
    found = []
    for number, group in enumerate(groups, 1):
        title = group[0].title + f" (data {number})" * (titles[group[0].title] > 1)
        found.append(_comparison(" ".join(printable(title).split()), group))
    return found


def _comparison(title: str, runs: list[Run]) -> Comparison:
    rows, repeated = [], []
    same = _grouped(runs, lambda r: json.dumps([r.method, r.variant, r.conditions], sort_keys=True))
    for group in same.values():
        by_order = _grouped(group, lambda run: run.order)
        rows.append(Row([by_order[order][0] for order in sorted(by_order)]))
        repeated += [str(run.folder) for copies in by_order.values() for run in copies[1:]]
    table = Comparison(title, rows)
    # The set of seeds that lets the most runs be compared like with like.
    sets = list(dict.fromkeys(row.orders for row in rows))
    usual = max(sets, key=lambda orders: len(orders) * sum(orders <= r.orders for r in rows))
    unmatched = sum(len(row.orders - usual) for row in rows if usual <= row.orders)
    for row in rows:
        if usual <= row.orders:
            row.runs = [run for run in row.runs if run.order in usual]
    rows.sort(key=lambda row: -np.nan_to_num(row.score("Final").mean(), nan=-np.inf))
    spread = "Mean ± standard deviation over the seeds" if len(usual) > 1 else "Seed"
    table.notes.append(f"{spread} {_seeds(usual)}.")
    if unmatched:
        table.notes.append(
            f"Left out, since other rows lack their seeds: {counted(unmatched, 'run')}."
        )
    if repeated:
        table.notes.append(f"Left out as repeats of a run: {some(repeated)}.")
    _name(rows)
    _mark_conditions(table)
    for row in rows:
        if row.orders != usual:
            table.mark(row, f"Another set of class orders, with the seeds {_seeds(row.orders)}.")
    return table


def _name(rows: list[Row]) -> None:
    """A method's name, and the settings in which its rows differ."""
    for row in rows:
        own = row.runs[0]
        siblings = [other.runs[0].variant for other in rows if other.runs[0].method == own.method]
        differing = [
            f"{k}={v}" for k, v in own.variant.items() if any(s.get(k) != v for s in siblings)
        ]
        row.name = " ".join(printable(" ".join([own.method, *differing])).split())


def _mark_conditions(table: Comparison) -> None:
    for name in table.rows[0].runs[0].conditions:
        values = [row.runs[0].conditions[name] for row in table.rows]
        ((usual, _),) = Counter(values).most_common(1)
        if name == "backbone":
            table.notes.append(f"Backbone: {usual}.")
        for row, value in zip(table.rows, values, strict=True):
            if value != usual:
                what = (
                    _differences(json.loads(value), json.loads(usual)) if value[0] == "{" else value
                )
                table.mark(row, f"Another {name}: {what}.")


def _differences(own: dict[str, Any], usual: dict[str, Any]) -> str:
    return "; ".join(f"{k} {v} for {usual.get(k)}" for k, v in own.items() if v != usual.get(k))


def _seeds(orders: Iterable[Any]) -> str:
    return some([str(seed) for seed, _ in sorted(orders)], 10)


def _grouped(runs: Iterable[Run], key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups
