"""The runs of a comparison: finding them, and grouping them into tables and rows."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_lowercase
from typing import Any, TypeVar

import numpy as np
from pydantic import SkipValidation
from pydantic.dataclasses import dataclass as validated_dataclass

from cambium.errors import CambiumError, counted, printable, some
from cambium.experiments.results import RESULTS, Result
from cambium.store.documents import read_json
from cambium.store.files import is_hidden

Key = TypeVar("Key", bound=Hashable)


@validated_dataclass(frozen=True)
class Run:
    """A finished run of either track, as a comparison needs it."""

    folder: Path
    protocol: str
    """Equal for runs that belong in one table."""
    title: str
    """The title of that table."""
    method: str
    variant: dict[str, Any]
    """What sets it apart from other runs of its method, the seed aside."""
    conditions: dict[str, str]
    """What a fair comparison has in common: the backbone and the preprocessing."""
    order: tuple[int, tuple[str, ...]]
    """The seed, and the order of the classes or domains."""
    scores: dict[str, float | None]
    seen: list[int]
    curve: list[float | None]
    matrix: list[list[float | None]]
    units: tuple[str, str]
    """The units of `seen` and of `curve`."""
    result: SkipValidation[Result | None] = None
    """None for an agent's run."""


def find_results(folders: Iterable[Path]) -> list[Run]:
    """Read every finished run in or below the folders, once. Hidden folders are passed over."""
    files: dict[Path, Path] = {}
    for folder in folders:
        below = sorted(file for file in folder.rglob(RESULTS) if not is_hidden(file, folder))
        if not (results := [folder] if folder.is_file() else below):
            message = f"There is no finished run in {folder}."
            if any(folder.rglob("*.npy")):
                message += " For the ultrametric benchmark, use: cambium ultrametric --plot DIR"
            raise CambiumError(message)
        files |= {file.resolve(): file for file in results}
    return list(map(_read, files.values()))


def _read(path: Path) -> Run:
    try:
        content = read_json(path)
        if content.get("track") == "reinforcement":
            return _agent_run(content, path.parent)
        return _classifier_run(Result.parse(content, path))
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise CambiumError(f"{path} is not a Cambium result.") from error


def _classifier_run(result: Result) -> Run:
    settings = result.settings
    data = settings["data"]
    domains = settings.get("domains")
    backbone = settings["backbone"]["architecture"]["name"]
    sizes = settings["stage_sizes"]
    if not backbone.startswith("scratch:"):  # whose random weights differ by seed
        backbone += f" ({settings['backbone']['fingerprint'][:6]})"
    stream = {key: settings[key] for key in ("boundaries", "blur") if key in settings}
    details = [f"{len(sizes)} domains" if domains else _describe_stages(sizes)]
    if settings["scenario"] != "class":
        details.append(f"{settings['scenario']}-incremental")
    details += [f"{key} {value}" for key, value in stream.items()]
    if "validation" in data:
        details.append("on validation images")
    kinds = sorted({name.partition(" ")[0] for name in domains or ()})
    classes = sorted(settings["class_order"])
    assert result.folder is not None
    return Run(
        folder=result.folder,
        protocol=json.dumps(
            [data["fingerprint"], settings["scenario"], sizes, stream, classes, kinds]
        ),
        title=f"{Path(data['name']).name}: {', '.join(details)}",
        method=settings["method"],
        variant=settings["hyperparameters"] | {"source": (settings["method_source"] or "")[:6]},
        conditions={"backbone": backbone, "preprocessing": _view(settings["view"])},
        order=(settings["seed"], (*settings["class_order"], *(domains or ()))),
        scores={
            "Average": result.average_accuracy,
            "Final": result.final_accuracy,
            "Forgetting": result.forgetting,
            **({"Online": result.challenge.online} if result.challenge else {}),
        },
        seen=[number if domains else stage.seen for number, stage in enumerate(result.stages, 1)],
        curve=[stage.top1 for stage in result.stages],
        matrix=result.accuracy_matrix,
        units=("Domains seen" if domains else "Classes seen", "Accuracy (%)"),
        result=result,
    )


def _agent_run(content: dict[str, Any], folder: Path) -> Run:
    """Read an agent's plain JSON, so that a report needs none of the libraries that made it."""
    settings = content["settings"]
    matrix = [list(map(float, row)) for row in content["reward_matrix"]]
    environments = [task["env"] for task in settings["tasks"]]
    if not matrix or {len(matrix), *map(len, matrix)} != {len(environments)}:
        raise ValueError("its tasks do not add up")
    names = ", ".join(dict.fromkeys(environments))
    curve: list[float | None] = [sum(row[:t]) / t for t, row in enumerate(matrix, 1)]
    return Run(
        folder=folder,
        protocol=json.dumps([environments, settings["steps"], settings["spaces"]]),
        title=f"{names}: {len(matrix)} tasks of {settings['steps']} steps",
        method=settings["method"],
        variant=settings["settings"]
        | {f"ppo.{key}": value for key, value in settings["ppo"].items()},
        conditions={},
        order=(settings["seed"], tuple(json.dumps(task) for task in settings["tasks"])),
        scores={
            "Online": content["online_reward"],
            "Final": content["final_reward"],
            "Forgetting": content["forgetting"],
        },
        seen=list(range(1, len(matrix) + 1)),
        curve=curve,
        matrix=matrix,  # type: ignore[arg-type]
        units=("Tasks seen", "Reward"),
    )


def _describe_stages(sizes: list[int]) -> str:
    if len(set(sizes)) == 1:
        return f"{counted(len(sizes), 'stage')} of {sizes[0]} classes"
    if len(set(sizes[1:])) == 1:
        return f"{sizes[0]} classes, then {len(sizes) - 1} × {sizes[1]}"
    return f"stages of {', '.join(map(str, sizes))} classes"


def _view(view: dict[str, Any]) -> str:
    """Return a view as text. Fields that earlier releases lacked count only where they are set."""
    later = {"border": 0, "grey": False, "shift": None, "jitter": False, "pixel_range": None}
    # The choice is left open only if no training image has a colour profile.
    profiles = {"colour_profiles": bool(view.get("colour_profiles"))}
    return json.dumps(later | view | profiles, sort_keys=True)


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
        """The (runs, stages) accuracies of each other score that all of its runs have."""
        curves = [run.result.other_curves() if run.result else {} for run in self.runs]
        shared = [name for name in curves[0] if all(name in each for each in curves)]
        return {name: np.array([each[name] for each in curves], float) for name in shared}

    def values(self, of: Callable[[Run], Any]) -> np.ndarray:
        """Return a value of each run along the first axis, with NaN for what is undefined."""
        return np.array([of(run) for run in self.runs], float)

    def score(self, name: str) -> np.ndarray:
        return self.values(lambda run: run.scores.get(name))


@dataclass
class Comparison:
    """The rows of one table, with notes on where comparing them is not fair."""

    title: str
    rows: list[Row]
    """The rows, with the best final score first."""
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
    """Group runs into tables, the one with the most runs first."""
    groups = sorted(_grouped(runs, lambda run: run.protocol).values(), key=len, reverse=True)
    titles = Counter(group[0].title for group in groups)
    tables = []
    for number, group in enumerate(groups, 1):
        title = group[0].title
        if titles[title] > 1:
            title += f" (data {number})"
        tables.append(_comparison(" ".join(printable(title).split()), group))
    return tables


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
    _name_rows(rows)
    _mark_conditions(table)
    for row in rows:
        if row.orders != usual:
            table.mark(row, f"Another set of class orders, with the seeds {_seeds(row.orders)}.")
    return table


def _name_rows(rows: list[Row]) -> None:
    """Name each row by its method, and the settings in which that method's rows differ."""
    for row in rows:
        run = row.runs[0]
        siblings = [other.runs[0].variant for other in rows if other.runs[0].method == run.method]
        differing = [
            f"{k}={v}" for k, v in run.variant.items() if any(s.get(k) != v for s in siblings)
        ]
        row.name = " ".join(printable(" ".join([run.method, *differing])).split())


def _mark_conditions(table: Comparison) -> None:
    """Mark the rows whose backbone or preprocessing is not the usual one."""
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


def _differences(values: dict[str, Any], usual: dict[str, Any]) -> str:
    return "; ".join(f"{k} {v} for {usual.get(k)}" for k, v in values.items() if v != usual.get(k))


def _seeds(orders: Iterable[Any]) -> str:
    return some([str(seed) for seed, _ in sorted(orders)], 10)


def _grouped(runs: Iterable[Run], key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups
