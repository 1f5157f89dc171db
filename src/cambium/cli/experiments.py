"""The commands for experiments: run, diagnose, sweep, report, rl and challenge."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter

import cambium
from cambium import defaults
from cambium.cli import flags
from cambium.cli.flags import RL_OPTIONS, RUN_OPTIONS, Format, option, switch, with_flags
from cambium.errors import CambiumError, counted, printable

RUNS_FOLDER = Path("runs")
Seeds = Annotated[
    list[str] | None, option("S,...", f"One run per seed.  [default: {defaults.SEED}]")
]


@with_flags(RUN_OPTIONS)
def run(
    config: Annotated[
        Path | None, option("FILE", "A recipe or a PILOT config; flags override it.")
    ] = None,
    seed: Seeds = None,
    dry_run: Annotated[
        bool, switch("--dry-run", "Print the resolved settings, and load nothing.")
    ] = False,
    output: flags.Output = Format.TABLE,
    **options: Any,
) -> None:
    """Run a benchmark: learn a dataset in stages."""
    if config is None and "data" not in options:
        raise BadParameter("give --data or --config; try --data digits.")

    from rich.console import Console

    from cambium.engine import distributed
    from cambium.experiments.configs import one_per_seed
    from cambium.experiments.run_dir import ACCURACY_PLOT, ONLINE_PLOT
    from cambium.experiments.runner import execute
    from cambium.report import plots, tables

    runs = one_per_seed(config, options | _parse_seeds(seed))
    if dry_run:
        resolved = runs[0].resolved() | {"seed": [each.seed for each in runs]}
        print(json.dumps(resolved, indent=2))
        return
    results = []
    for result in execute(runs, RUNS_FOLDER, shown=True):
        if not distributed.is_main_process():
            continue
        assert result.folder is not None
        results.append(result)
        plots.save_accuracy_plot(result, result.folder / ACCURACY_PLOT)
        if result.challenge:
            plots.save_online_plot(result, result.folder / ONLINE_PLOT)
        if output is Format.JSON:
            print(result.to_json(indent=None))
        else:
            print(tables.title(result), end="\n\n")
            Console().print(tables.stage_table(result))
            print(f"\n{tables.summary(result)}\n\nResults, plot and model: {result.folder}\n")
    if len(results) > 1 and output is Format.TABLE:
        print(tables.over_seeds(results))


def diagnose(
    folder: Annotated[Path, Argument(metavar="DIR", help="A finished run.")],
) -> None:
    """Show where and why a run lost accuracy."""
    from rich.console import Console

    from cambium.experiments.results import Result, result_files
    from cambium.report import plots, tables

    for result in map(Result.read, result_files(folder)):
        assert result.folder is not None
        print(tables.title(result), end="\n\n")
        Console().print(tables.diagnosis_table(result))
        plot = result.folder / plots.DIAGNOSIS_PLOT
        plots.save_diagnosis_plot(result, plot)
        print(f"\n{tables.diagnosis_summary(result)}\n\nPlot: {plot}\n")


def _parse_seeds(seeds: list[str] | None) -> dict[str, list[str]]:
    return {"seed": flags.parse_list(",".join(seeds))} if seeds else {}


def sweep(
    file: Annotated[Path, Argument(metavar="FILE", help="The grid, as TOML.")],
    out: Annotated[Path | None, option("DIR", "[default: runs/ and the file's name]")] = None,
    jobs: Annotated[
        int | None, option("N", "Runs at a time on this machine.  [default: 1]")
    ] = None,
    slurm: Annotated[bool, switch("--slurm", "Submit the runs to Slurm, and wait.")] = False,
    dry_run: Annotated[bool, switch("--dry-run", "List the runs, and start none.")] = False,
) -> None:
    """Run a grid of experiments, skipping those that are finished."""
    from cambium.experiments.sweeps.plan import SweepPlan
    from cambium.progress import console

    options = flags.given(out=out, jobs=jobs)
    if dry_run:
        plan = SweepPlan.read(file, **options)
        trials = [job for each in plan.points for job in each.trials(plan.options.validation)]
        runs = [job for each in plan.points for job in each.jobs]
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
    out: Annotated[Path, option("DIR", "[default: report]")] = Path("report"),
    baseline: Annotated[
        str | None, option("NAME", "The method or row to give paired differences from.")
    ] = None,
) -> None:
    """Compare runs: one HTML page, with its tables and figures as files."""
    written = cambium.write_report(*folders, out=out, baseline=baseline)
    for section in written.sections:
        print(printable(f"{section.title}\n\n{section.markdown}"))
    print(f"Report: {written.page}")


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in values.items())


@with_flags(RL_OPTIONS)
def rl(
    config: Annotated[Path | None, option("FILE", "A recipe; flags override it.")] = None,
    seed: Seeds = None,
    output: flags.Output = Format.TABLE,
    **options: Any,
) -> None:
    """Run an agent through a sequence of changing environments."""
    from rich.console import Console

    from cambium.experiments.rl.results import REWARD_PLOT, AgentDir
    from cambium.experiments.rl.runner import runs_of, train_agent
    from cambium.report import plots, tables

    runs = runs_of(config, options | _parse_seeds(seed))
    for out in filter(None, (each.out for each in runs)):
        AgentDir(out).require_own_files()
    for each in runs:
        result = train_agent(each, RUNS_FOLDER)
        assert result.folder is not None
        plots.save_reward_plot(result, result.folder / REWARD_PLOT)
        if output is Format.JSON:
            print(result.model_dump_json())
        else:
            print(tables.agent_title(result), end="\n\n")
            Console().print(tables.reward_table(result))
            print(f"\n{tables.agent_summary(result)}\n\nResults, plot and agent: {result.folder}\n")


def challenge(
    folders: Annotated[
        list[Path], Argument(metavar="DIR...", help="One method's runs of both tracks.")
    ],
    output: flags.Output = Format.TABLE,
) -> None:
    """Give the CVPR 2021 challenge's overall score."""
    score = cambium.challenge(*folders)
    if output is Format.JSON:
        flags.print_json(score)
    else:
        print(
            f"{score.method}: supervised {score.supervised:.4f}, reinforcement "
            f"{score.reinforcement:.4f}, overall {score.overall:.4f}"
        )
