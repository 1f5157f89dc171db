"""The runner of a sweep: first the trials that choose hyperparameters, then the runs."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cambium.data.read_options import flag
from cambium.errors import CambiumError
from cambium.experiments.sweeps.jobs import Outcome, earlier_outcome, run_locally
from cambium.experiments.sweeps.kinds import BENCHMARK, KINDS
from cambium.experiments.sweeps.plan import GridPoint, Job, SweepPlan
from cambium.store.documents import read_json
from cambium.store.files import inside, write_atomically

CHOICES = "choices.json"

OnOutcome = Callable[[Outcome, int, int], None]
"""A function that is told each outcome, its number, and how many its round has."""


@dataclass(frozen=True)
class SweepResult:
    """The outcome of every run and trial of a sweep."""

    folder: Path
    kind: str
    runs: list[Outcome]
    trials: list[Outcome]
    choices: list[dict[str, Any]]
    """For each point of the grid with candidates: all their scores, and the one chosen."""

    @property
    def failed(self) -> list[Outcome]:
        """The trials and runs that ended in an error."""
        return [outcome for outcome in self.trials + self.runs if outcome.error]


def sweep(
    file: str | os.PathLike[str],
    *,
    slurm: bool = False,
    watcher: OnOutcome | None = None,
    **options: Any,
) -> SweepResult:
    """Run a grid of experiments, skipping those that are finished.

    Args:
        file: The grid, as TOML.
        slurm: Submit the runs to Slurm and wait, instead of running them here.
        watcher: Called with each outcome, its number, and how many its round has.
        **options: Values that override the file's keys, such as `out` and `jobs`.

    Returns:
        The outcome of every run. A failed run is among them, and raises nothing.

    Example:
        ```python
        done = cambium.sweep("study.toml", jobs=2)
        print(done.folder, [outcome.error for outcome in done.failed])
        ```
    """
    plan = SweepPlan.read(Path(file), **options)
    if any(grid_point.candidates for grid_point in plan.points):
        _require_own_choices(plan.out / CHOICES)
    BENCHMARK.forget_data()
    KINDS[plan.options.kind].show_data([grid_point.jobs[0].values for grid_point in plan.points])

    def finish(jobs: list[Job]) -> dict[Path, Outcome]:
        outcomes = {}
        for outcome in _outcomes(jobs, plan, slurm):
            outcomes[outcome.folder] = outcome
            if watcher:
                watcher(outcome, len(outcomes), len(jobs))
        return {job.folder: outcomes[job.folder] for job in jobs}

    tried = finish([job for each in plan.points for job in each.trials(plan.options.validation)])
    jobs, choices, unchosen = [], [], []
    for grid_point in plan.points:
        chosen: dict[str, Any] | None = {}
        if grid_point.candidates:
            choices.append(_choice(grid_point, tried, plan))
            chosen = choices[-1]["chosen"]
        if chosen is None:
            cause = "No candidate finished, so nothing was chosen."
            unchosen += [Outcome(job.folder, "failed", error=cause) for job in grid_point.jobs]
        else:
            jobs += [job.with_choice(chosen) for job in grid_point.jobs]
    if choices:
        write_atomically(plan.out / CHOICES, json.dumps(choices, indent=1).encode())
    runs = [*finish(jobs).values(), *unchosen]
    return SweepResult(plan.out, plan.options.kind, runs, list(tried.values()), choices)


def _require_own_choices(path: Path) -> None:
    if not path.exists():
        return
    with suppress(CambiumError, ValueError, LookupError, TypeError):
        if "candidates" in read_json(path)[0]:
            return
    raise CambiumError(
        f"{path} was not written by a sweep. Move it, or choose another {flag('out')}."
    )


def _outcomes(jobs: list[Job], plan: SweepPlan, on_slurm: bool) -> Iterator[Outcome]:
    left = []
    for job in jobs:
        if outcome := earlier_outcome(job):
            yield outcome
        else:
            left.append(job)
    if left and on_slurm:
        from cambium.experiments.sweeps.slurm import run_on_slurm

        yield from run_on_slurm(left, plan.options.slurm, inside(plan.out, ".slurm"))
    elif left:
        yield from run_locally(left, plan.options.jobs, plan.options.devices)


def _choice(grid_point: GridPoint, tried: dict[Path, Outcome], plan: SweepPlan) -> dict[str, Any]:
    """Return a grid point's entry in `choices.json`. Of equal scores the first wins."""
    trials = grid_point.trials(plan.options.validation)
    scores = [tried[trial.folder].scores.get(plan.options.choose_by) for trial in trials]
    best = max((score for score in scores if score is not None), default=None)
    return {
        "for": {key: value for key, value in grid_point.jobs[0].shown.items() if key != "seed"},
        "chosen": None if best is None else grid_point.candidates[scores.index(best)],
        "candidates": [
            {"values": values, "score": score, "scores": tried[trial.folder].scores}
            for values, score, trial in zip(grid_point.candidates, scores, trials, strict=True)
        ],
    }
