"""`cambium run`."""

import csv
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from cambium.cli import flags
from cambium.cli.flags import Format, text

RUNS_FOLDER = Path("runs")
NOT_OPTIONS = ("config", "dry_run", "output")


def run(
    config: Annotated[
        Path | None, text("FILE", "A recipe or a PILOT config; flags override it.")
    ] = None,
    method: flags.Method = None,
    data: Annotated[
        str | None, text("NAME|PATH", "A named dataset, class folders, or a table of images.")
    ] = None,
    test_data: Annotated[str | None, text("PATH", "Test images, if the data has none.")] = None,
    data_dir: Annotated[Path | None, text("DIR", "Where a named dataset's files are.")] = None,
    path_column: flags.PathColumn = None,
    label_column: flags.LabelColumn = None,
    split_column: flags.SplitColumn = None,
    class_level: flags.ClassLevel = None,
    backbone: flags.Backbone = None,
    weights: flags.Weights = None,
    preprocess: flags.Preprocess = None,
    image_size: flags.ImageSize = None,
    whole_frame: flags.WholeFrame = None,
    view: flags.View = None,
    init_cls: Annotated[int | None, text("N", "Classes in the first stage.")] = None,
    increment: Annotated[int | None, text("N", "Classes in each later stage.")] = None,
    stage_sizes: Annotated[str | None, text("N,N,...", "Classes in each stage.")] = None,
    seed: flags.Seeds = None,
    shuffle: Annotated[
        bool | None, Option(help="PILOT's class order for the seed (default), or the dataset's.")
    ] = None,
    class_order: Annotated[str | None, text("A,B,...", "Classes by name or index.")] = None,
    scenario: Annotated[
        str | None, text("class|task|domain", "What changes, and what is known at test time.")
    ] = None,
    domains: Annotated[
        str | None,
        text("folders|permuted|rotated|split", "What makes a domain.  [default: folders]"),
    ] = None,
    stages: Annotated[int | None, text("N", "Permutations or rotations.  [default: 20]")] = None,
    domain_order: Annotated[str | None, text("A,B,...", "Domains by name or index.")] = None,
    boundaries: Annotated[
        str | None, text("given|withheld|blurred", "Score each batch before it is learnt.")
    ] = None,
    blur: Annotated[
        float | None, text("X", "The share of a stage that fades.  [default: 0.5]")
    ] = None,
    train_per_class: Annotated[int | None, text("N", "Use only so many training images.")] = None,
    test_per_class: Annotated[int | None, text("N", "Use only so many test images.")] = None,
    test_every: Annotated[int | None, text("N", "Also test after every N updates.")] = None,
    reference: Annotated[
        Path | None, text("DIR", "A joint run, for intransigence; made there if need be.")
    ] = None,
    frozen_baseline: Annotated[
        bool | None, Option(help="After training, also score the frozen backbone (default).")
    ] = None,
    test_share: Annotated[
        float | None, text("X", "Held out where there is no test data.  [default: 0.2]")
    ] = None,
    split_seed: Annotated[int | None, text("S", "Decides that split.  [default: 0]")] = None,
    validation: Annotated[
        float | None, text("X", "Test on this share of the training images instead.")
    ] = None,
    skip_unreadable: flags.SkipUnreadable = None,
    assignments: flags.Assignments = None,
    precision: flags.Precision = None,
    device: flags.Device = None,
    workers: Annotated[int | None, text("N", "Threads that decode images.")] = None,
    micro_batch: flags.MicroBatch = None,
    cache: flags.Cache = None,
    progress: flags.Progress = None,
    out: flags.Out = None,
    overwrite: flags.Overwrite = None,
    tensorboard: Annotated[bool | None, flags.flag("--tensorboard", "Log for TensorBoard.")] = None,
    plugins: flags.Plugins = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the resolved settings, and load nothing.")
    ] = False,
    output: flags.Output = Format.TABLE,
) -> None:
    """Run a benchmark: learn a dataset in stages."""
    given = flags.given(**locals())
    overrides = _overrides({k: v for k, v in given.items() if k not in NOT_OPTIONS})
    if config is None and data is None:
        raise BadParameter("give --data or --config; try --data digits.")

    from rich.console import Console

    from cambium.engine import distributed
    from cambium.experiments.configs import one_per_seed
    from cambium.experiments.run_folder import ONLINE_PLOT, PLOT
    from cambium.experiments.runner import execute
    from cambium.report import plots, tables

    runs, results = one_per_seed(config, overrides), []
    if dry_run:
        resolved = runs[0].resolved() | {"seed": [options.seed for options in runs]}
        print(json.dumps(resolved, indent=2))
        return
    for result in execute(runs, RUNS_FOLDER, shown=True):
        if not distributed.leads():
            continue
        assert result.folder is not None
        results.append(result)
        plots.save_accuracy_plot(result, result.folder / PLOT)
        if result.challenge:
            from cambium.report import online

            online.save_plot(result, result.folder / ONLINE_PLOT)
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

    from cambium.experiments.results import Result
    from cambium.experiments.run_folder import result_files
    from cambium.report import diagnosis, tables

    for result in map(Result.read, result_files(folder)):
        assert result.folder is not None
        print(tables.title(result), end="\n\n")
        Console().print(diagnosis.table(result))
        diagnosis.save_plot(result, result.folder / diagnosis.PLOT)
        print(f"\n{diagnosis.summary(result)}\n\nPlot: {result.folder / diagnosis.PLOT}\n")


def _overrides(given: dict[str, Any]) -> dict[str, Any]:
    if "seed" in given:
        given["seed"] = ",".join(given["seed"])
    for name in {"seed", "stage_sizes", "class_order", "domain_order"} & set(given):
        given[name] = next(csv.reader([" ".join(given[name].split())], skipinitialspace=True))
    if "assignments" in given:
        given["settings"] = flags.assigned(given.pop("assignments"))
    if "view" in given:
        given["view"] = flags.assigned(given["view"])
    return given
