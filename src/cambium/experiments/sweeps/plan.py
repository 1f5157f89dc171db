"""A sweep's plan: its file, and the jobs that the file stands for."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt
from pydantic_core import to_jsonable_python

from cambium.errors import CambiumError, some
from cambium.experiments import configs
from cambium.experiments.sweeps.kinds import KINDS, Values
from cambium.settings import Settings
from cambium.store import fingerprints

MOST_RUNS = 20_000
MOST_NAME = 80
NAMED = ("config", "method", "data", "dataset", "seqtype", "seed")
VALIDATION = ".validation"
# They decide how a run is carried out, and not its result.
INCIDENTAL = {"device", "workers", "micro_batch", "cache", "progress", "tensorboard", "gpu"}


class SweepOptions(Settings):
    """The keys of a sweep's file that are no options of its runs."""

    kind: Literal["run", "rl", "ultrametric"] = "run"
    out: Path | None = None
    jobs: PositiveInt = 1
    devices: tuple[str, ...] = ()
    validation: float = Field(0.1, gt=0, lt=1)
    choose_by: Literal["final_accuracy", "average_accuracy"] = "final_accuracy"
    case: tuple[Values, ...] = Field(({},), min_length=1)
    slurm: Values = Field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """One run. Its config is read where it runs, since a PILOT config looks for GPUs."""

    kind: str
    values: Values
    """Its options, and perhaps the `config` that they override."""
    shown: Values
    """The options that set it apart from the others."""
    out: Path
    """The sweep's folder."""
    trial: bool = False
    """Whether it serves only to choose hyperparameters."""
    unchosen: "Job | None" = None
    """The job before a choice. Its name is kept, so that a new choice supersedes the former."""

    @property
    def name(self) -> str:
        """The folder's name. It depends on this job's options alone, so that a grid can grow."""
        if self.unchosen:
            return self.unchosen.name
        flat = _flat(self.values, "")
        keys = [key for key in NAMED if key in flat] + sorted(key for key in flat if "." in key)
        words = [_word(key, flat[key]) for key in keys]
        text = re.sub(r"[^\w.=+-]+", "-", "_".join(words), flags=re.ASCII).strip(".-")
        defining = {key: value for key, value in self.values.items() if key not in INCIDENTAL}
        return (
            f"{text[:MOST_NAME] or 'run'}-{fingerprints.of_json(to_jsonable_python(defining))[:8]}"
        )

    @property
    def folder(self) -> Path:
        return self.out / VALIDATION / self.name if self.trial else self.out / self.name

    def changed(self, flat: Values) -> Self:
        """Return the job with these options, in which `settings.lr` names an entry of a table."""
        values = configs.over(self.values, _nested(flat))
        return replace(self, values=values, shown=self.shown | flat)

    def with_choice(self, chosen: Values) -> Self:
        """Return the job with the chosen hyperparameters, under its present name."""
        return replace(self.changed(chosen), unchosen=self)


@dataclass(frozen=True)
class GridPoint:
    """A point of the grid with all its seeds, and the candidates to choose from for it."""

    jobs: list[Job]
    candidates: list[Values]

    def trials(self, share: float) -> list[Job]:
        """Return a job for each candidate, tested on this share of the training data."""
        first = self.jobs[0]
        seeds = [job.values["seed"] for job in self.jobs]
        held_out = KINDS[first.kind].held_out(share, seeds) if self.candidates else {}
        first = replace(first, values=first.values | held_out, trial=True)
        shown = {key: value for key, value in first.shown.items() if key != "seed"}
        return [replace(first, shown=shown).changed(each) for each in self.candidates]


@dataclass(frozen=True)
class SweepPlan:
    """All the jobs of a sweep, by point of the grid."""

    options: SweepOptions
    out: Path
    points: list[GridPoint]

    @classmethod
    def read(cls, path: Path, **overrides: Any) -> Self:
        """Read a sweep's file and check every run's options, so that a slip costs no time."""
        values = configs.read_toml(path) | overrides
        options = SweepOptions.parse(
            {k: values.pop(k) for k in SweepOptions.model_fields if k in values}, str(path)
        )
        out = options.out or Path("runs") / path.stem
        try:
            points = [
                each for case in options.case for each in _grid_points(options, values, case, out)
            ]
            names = Counter(job.name for grid_point in points for job in grid_point.jobs)
            if twice := [name for name, count in names.items() if count > 1]:
                raise CambiumError(f"These runs are listed twice: {some(twice)}.")
            for grid_point in points:
                for trial in grid_point.trials(options.validation):
                    _checked(trial)
        except CambiumError as error:
            raise CambiumError(f"{path}: {error}") from None
        return cls(options, out, points)


def _grid_points(
    options: SweepOptions, shared: Values, case: Values, out: Path
) -> Iterator[GridPoint]:
    shared, case = dict(shared), dict(case)
    case_grid, case_choice = (_flat(case.pop(name, {}), name) for name in ("grid", "choose"))
    fixed = _flat(case, "case")
    grid, choice = (_flat(shared.pop(name, {}), name) for name in ("grid", "choose"))
    # What a case says replaces what the file says for all.
    grid = {k: v for k, v in grid.items() if k not in fixed | case_choice} | case_grid
    choice = {k: v for k, v in choice.items() if k not in fixed | case_grid} | case_choice
    if clashing := sorted({*grid} & {*choice} | {"seed"} & {*choice}):
        raise CambiumError(f"{some(clashing)} cannot be chosen: the grid or the seed decides it.")
    if placed := sorted({"out", "overwrite"} & {*shared, *fixed, *grid, *choice}):
        raise CambiumError(f"A sweep decides {some(placed)} for each run itself.")
    seeds = {"seed": grid.pop("seed")} if "seed" in grid else {}
    base = Job(options.kind, shared, {}, out).changed(fixed)
    candidates = _combinations(choice) if choice else []
    if (
        len(points := _combinations(grid)) * len(_combinations(seeds)) * len(options.case)
        > MOST_RUNS
    ):
        raise CambiumError(f"A sweep has at most {MOST_RUNS} runs.")
    for point in points:
        job = base.changed(point)
        all_seeds = _checked(replace(job, values=job.values | seeds))
        yield GridPoint([job.changed({"seed": seed}) for seed in all_seeds], candidates)


def _checked(job: Job) -> list[int]:
    """Check a job's options, and return its seeds."""
    try:
        return KINDS[job.kind].check(job.values)
    except CambiumError as error:
        where = ", ".join(f"{key} = {value!r}" for key, value in job.shown.items())
        raise CambiumError(f"With {where}: {error}" if where else str(error)) from None


def _combinations(grid: Values) -> list[Values]:
    for key, values in grid.items():
        if not (isinstance(values, list) and values):
            raise CambiumError(f"Give a list of values for {key}, not {values!r}.")
    if math.prod(map(len, grid.values())) > MOST_RUNS:
        raise CambiumError(f"A sweep has at most {MOST_RUNS} runs.")
    return [dict(zip(grid, point, strict=True)) for point in product(*grid.values())]


def _flat(table: Any, name: str) -> Values:
    """Flatten tables: `settings = {lr = x}` becomes `"settings.lr" = x`."""
    if not isinstance(table, Mapping):
        raise CambiumError(f"{name} must be a table, as in [{name}].")
    flat: Values = {}
    for key, value in table.items():
        inner = key in configs.TABLES and isinstance(value, Mapping)
        flat |= {f"{key}.{k}": v for k, v in value.items()} if inner else {key: value}
    return flat


def _nested(flat: Values) -> Values:
    values: Values = {}
    for key, value in flat.items():
        table, dot, inner = key.partition(".")
        values[table] = {**values.get(table, {}), inner: value} if dot else value
    return values


def _word(key: str, value: Any) -> str:
    if key in NAMED[:-1]:
        return re.sub(r"\.(toml|json)$", "", Path(str(value)).name)
    return f"{key.rpartition('.')[2]}={value}"
