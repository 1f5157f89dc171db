"""The ultrametric benchmark's scores and plots, for every run that a folder holds."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.table import Table

from cambium.errors import CambiumError
from cambium.experiments.ultrametric import outputs, records, scores
from cambium.experiments.ultrametric.options import Options, Plotting
from cambium.experiments.ultrametric.scores import Profile
from cambium.report import tables, timescales
from cambium.store.files import inside

PLOTS = "plots"


@dataclass(frozen=True)
class Report:
    """The streams that one learner has had, on one kind of data."""

    profiles: list[Profile]
    folder: Path
    """Has their plots, and `scores.json`."""


def ultrametric(**options: Any) -> Report | None:
    """Runs the benchmark, and plots it with the other streams of the same learner in `out`.

    The options are the flags of `cambium ultrametric`. A dry run returns None.
    """
    from cambium.experiments.ultrametric import runner

    if isinstance(options.get("dataset"), os.PathLike):
        options["dataset"] = os.fspath(options["dataset"])
    chosen = Options.parse(options, "The ultrametric benchmark")
    if not (folders := runner.run(chosen)):
        return None
    inside = folders[0].resolve().is_relative_to(chosen.out.resolve())
    root = chosen.out if inside else folders[0].resolve().parent.parent
    return _plot(root, chosen, records.read(folders[0]).family)[0]


def plot_ultrametric(folder: str | os.PathLike[str], **options: Any) -> list[Report]:
    """Plots every run below a folder, whichever program made it. The options are `Plotting`'s."""
    return _plot(Path(folder), Plotting.parse(options, "Plotting alone"), None)


def _plot(root: Path, options: Plotting, only: str | None) -> list[Report]:
    found = records.find(root)
    if not found:
        raise CambiumError(f"There is no run of the ultrametric benchmark in {root}.")
    several_depths = len({str(run.parameters.get("Tree Depth")) for run in found}) > 1
    families = scores.profiles(run for run in found if several_depths or only in (None, run.family))
    reports = [
        Report(families[name], inside(root, Path(PLOTS, name)))
        for name in ([only] if only else families)
    ]
    for report in reports:
        outputs.save(report.folder / "scores.json", list(map(_plain, report.profiles)))
        timescales.save_all(report.profiles, options, report.folder)
    if several_depths:
        timescales.save_depths(families, options.score, inside(root, PLOTS) / "depths.png")
    return reports


def _plain(profile: Profile) -> dict[str, Any]:
    values = {
        name: {block: asdict(value) for block, value in by_block.items()}
        for name, by_block in profile.scores.items()
    }
    return {"stream": profile.stream, "runs": [str(run.path) for run in profile.runs], **values}


def table(profile: Profile) -> Table:
    found = tables.plain_table(["Blocks of", "Final accuracy", "Gap", "Mean", "Aligned mean"])

    def cells(block: int) -> Iterable[str]:
        for name in ("gap", "mean", "aligned-mean"):
            value = profile.scores[name].get(block)
            margin = f" ± {value.margin:.2f}" if value and value.repeats > 1 else ""
            yield f"{value.mean:.2f}{margin}" if value else "-"

    for block in [*profile.blocks[1:], 0]:
        final = [run.accuracy[block][-1] for run in profile.runs if block in run.accuracy]
        found.add_row(
            f"{block:,}" if block else "original", f"{sum(final) / len(final):.2f}", *cells(block)
        )
    return found
