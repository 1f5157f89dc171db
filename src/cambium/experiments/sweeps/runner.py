"""A whole sweep: first the trials that choose hyperparameters, then the runs."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cambium.errors import CambiumError
from cambium.experiments.sweeps import local
from cambium.experiments.sweeps.kinds import IMAGES, KINDS
from cambium.experiments.sweeps.plan import Job, Plan, Setting
from cambium.experiments.sweeps.work import Outcome, skipped
from cambium.store.documents import read_json
from cambium.store.files import inside, write_atomically

CHOICES = "choices.json"

Watcher = Callable[[Outcome, int, int], None]
"""Is told each outcome, its number, and how many its round has."""


@dataclass(frozen=True)
class Sweep:
    folder: Path
    kind: str
    runs: list[Outcome]
    trials: list[Outcome]
    choices: list[dict[str, Any]]
    """For each point of the grid with candidates: all their scores, and the one chosen."""

    @property
    def failed(self) -> list[Outcome]:
        return [outcome for outcome in self.trials + self.runs if outcome.error]


def sweep(
    file: str | os.PathLike[str],
    *,
    slurm: bool = False,
    watcher: Watcher | None = None,
    **options: Any,
) -> Sweep:
    """Runs what is not finished. A failed run is in the result, and raises nothing.

    The options override the file's keys, such as `out` and `jobs`.
    """
    plan = Plan.read(Path(file), **options)
    if any(setting.candidates for setting in plan.settings):
        _require_own_choices(plan.out / CHOICES)
    IMAGES.forget_data()
    KINDS[plan.own.kind].show_data([setting.jobs[0].values for setting in plan.settings])

    def finish(jobs: list[Job]) -> dict[Path, Outcome]:
        outcomes = {}
        for outcome in _outcomes(jobs, plan, slurm):
            outcomes[outcome.folder] = outcome
            if watcher:
                watcher(outcome, len(outcomes), len(jobs))
        return {job.folder: outcomes[job.folder] for job in jobs}

    tried = finish([job for each in plan.settings for job in each.trials(plan.own.validation)])
    jobs, choices, unchosen = [], [], []
    for setting in plan.settings:
        chosen: dict[str, Any] | None = {}
        if setting.candidates:
            choices.append(_choice(setting, tried, plan))
            chosen = choices[-1]["chosen"]
        if chosen is None:
            cause = "No candidate finished, so nothing was chosen."
            unchosen += [Outcome(job.folder, "failed", error=cause) for job in setting.jobs]
        else:
            jobs += [job.with_choice(chosen) for job in setting.jobs]
    if choices:
        write_atomically(plan.out / CHOICES, json.dumps(choices, indent=1).encode())
    runs = [*finish(jobs).values(), *unchosen]
    return Sweep(plan.out, plan.own.kind, runs, list(tried.values()), choices)


def _require_own_choices(path: Path) -> None:
    if not path.exists():
        return
    with suppress(CambiumError, ValueError, LookupError, TypeError):
        if "candidates" in read_json(path)[0]:
            return
    raise CambiumError(f"{path} was not written by a sweep. Move it, or choose another --out.")


def _outcomes(jobs: list[Job], plan: Plan, on_slurm: bool) -> Iterator[Outcome]:
    left = []
    for job in jobs:
        if outcome := skipped(job):
            yield outcome
        else:
            left.append(job)
    if left and on_slurm:
        from cambium.experiments.sweeps import slurm

        yield from slurm.run(left, plan.own.slurm, inside(plan.out, ".slurm"))
    elif left:
        yield from local.run(left, plan.own.jobs, plan.own.devices)


def _choice(setting: Setting, tried: dict[Path, Outcome], plan: Plan) -> dict[str, Any]:
    """Of equal scores the first wins."""
    trials = setting.trials(plan.own.validation)
    scores = [tried[trial.folder].scores.get(plan.own.choose_by) for trial in trials]
    best = max((score for score in scores if score is not None), default=None)
    return {
        "for": {key: value for key, value in setting.jobs[0].shown.items() if key != "seed"},
        "chosen": None if best is None else setting.candidates[scores.index(best)],
        "candidates": [
            {"values": values, "score": score, "scores": tried[trial.folder].scores}
            for values, score, trial in zip(setting.candidates, scores, trials, strict=True)
        ],
    }
