"""`cambium sweep` and `cambium report`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import cambium
from cambium.cli import flags
from cambium.cli.flags import flag, text
from cambium.errors import CambiumError, counted, printable


def sweep(
    file: Annotated[Path, Argument(metavar="FILE", help="The grid, as TOML.")],
    out: Annotated[Path | None, text("DIR", "[default: runs/ and the file's name]")] = None,
    jobs: Annotated[int | None, text("N", "Runs at a time on this machine.  [default: 1]")] = None,
    slurm: Annotated[bool, flag("--slurm", "Submit the runs to Slurm, and wait.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", "List the runs, and start none.")] = False,
) -> None:
    """Run a grid of experiments, skipping those that are finished."""
    from cambium.experiments.sweeps.plan import Plan
    from cambium.progress import console

    options = flags.given(out=out, jobs=jobs)
    if dry_run:
        plan = Plan.read(file, **options)
        trials = [job for each in plan.settings for job in each.trials(plan.own.validation)]
        runs = [job for each in plan.settings for job in each.jobs]
        for job in trials + runs:
            print(printable(f"{job.folder}  {_listed(job.shown)}"))
        first = f", after {counted(len(trials), 'trial')} to choose from" if trials else ""
        print(counted(len(runs), "run") + first)
        return

    def show(outcome: Any, number: int, count: int) -> None:
        console.print(f"{number}/{count} {outcome.state}: {outcome.folder.name}", soft_wrap=True)

    done = cambium.sweep(file, slurm=slurm, watcher=show, **options)
    for choice in done.choices:
        if choice["chosen"]:
            print(
                printable(
                    f"Chosen for {_listed(choice['for']) or 'all'}: {_listed(choice['chosen'])}"
                )
            )
    states = Counter(outcome.state for outcome in done.runs)
    print(", ".join(f"{count} {state}" for state, count in states.items()), f"in {done.folder}")
    if states["failed"] < len(done.runs):
        command = "ultrametric --plot" if done.kind == "ultrametric" else "report"
        print(f"Next: cambium {command} {done.folder}")
    if done.failed:
        lines = "".join(f"\n  {outcome.folder.name}: {outcome.error}" for outcome in done.failed)
        raise CambiumError(printable(f"{counted(len(done.failed), 'run')} failed:{lines}"))


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Folders with finished runs.")],
    out: Annotated[Path, text("DIR", "[default: report]")] = Path("report"),
    baseline: Annotated[
        str | None, text("NAME", "The method or row to give paired differences from.")
    ] = None,
) -> None:
    """Compare runs: one HTML page, with its tables and figures as files."""
    written = cambium.write_report(*folders, out=out, baseline=baseline)
    for section in written.sections:
        print(printable(f"{section.title}\n\n{section.markdown}"))
    print(f"Report: {written.page}")


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in values.items())
