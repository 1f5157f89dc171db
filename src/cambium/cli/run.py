"""`cambium run`."""

import csv
import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from cambium import defaults

RUNS_FOLDER = Path("runs")
NOT_OPTIONS = ("config", "dry_run", "output")


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


def _text(metavar: str, description: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=description, show_default=False)


def run(
    config: Annotated[
        Path | None, _text("FILE", "A recipe or a PILOT config; flags override it.")
    ] = None,
    method: Annotated[
        str | None, _text("NAME", f"A method, or file.py:Class.  [default: {defaults.METHOD}]")
    ] = None,
    data: Annotated[
        str | None, _text("NAME|PATH", "A named dataset, class folders, or a table of images.")
    ] = None,
    test_data: Annotated[str | None, _text("PATH", "Test images, if the data has none.")] = None,
    data_dir: Annotated[Path | None, _text("DIR", "Where a named dataset's files are.")] = None,
    backbone: Annotated[
        str | None, _text("NAME|PATH", f"Any timm model.  [default: {defaults.BACKBONE}]")
    ] = None,
    weights: Annotated[Path | None, _text("FILE", "Local weights for the backbone.")] = None,
    preprocess: Annotated[str | None, _text("backbone|pilot", "How images are prepared.")] = None,
    image_size: Annotated[int | None, _text("N", "The side of the net's input.")] = None,
    init_cls: Annotated[int | None, _text("N", "Classes in the first stage.")] = None,
    increment: Annotated[int | None, _text("N", "Classes in each later stage.")] = None,
    stage_sizes: Annotated[str | None, _text("N,N,...", "Classes in each stage.")] = None,
    seed: Annotated[
        list[str] | None, _text("S,...", f"One run per seed.  [default: {defaults.SEED}]")
    ] = None,
    shuffle: Annotated[
        bool | None, Option(help="PILOT's class order for the seed (default), or the dataset's.")
    ] = None,
    class_order: Annotated[str | None, _text("A,B,...", "Classes by name or index.")] = None,
    scenario: Annotated[str | None, _text("class", "What is known at test time.")] = None,
    test_share: Annotated[
        float | None, _text("X", "Held out where there is no test data.  [default: 0.2]")
    ] = None,
    split_seed: Annotated[int | None, _text("S", "Decides that split.  [default: 0]")] = None,
    skip_unreadable: Annotated[
        bool | None, Option("--skip-unreadable", help="Leave out unreadable images and count them.")
    ] = None,
    assignments: Annotated[
        list[str] | None, _text("KEY=VALUE", "A hyperparameter; see `cambium methods`.", "--set")
    ] = None,
    precision: Annotated[str | None, _text("auto|fp32|bf16", "[default: auto]")] = None,
    device: Annotated[str | None, _text("D", "cpu, cuda, cuda:N or mps.  [default: auto]")] = None,
    workers: Annotated[int | None, _text("N", "Threads that decode images.")] = None,
    micro_batch: Annotated[int | None, _text("N", "Images per pass in training.")] = None,
    cache: Annotated[bool | None, Option(help="Keep features on disk (default).")] = None,
    progress: Annotated[bool | None, Option(help="Show progress (default).")] = None,
    out: Annotated[Path | None, _text("DIR", "[default: a new folder in runs/]")] = None,
    overwrite: Annotated[
        bool | None, Option("--overwrite", help="Replace another run's results in --out.")
    ] = None,
    plugins: Annotated[
        list[Path] | None, _text("FILE", "Python that registers your own parts.", "--plugin")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the resolved settings, and load nothing.")
    ] = False,
    output: Annotated[Format, Option("--format", help="What to print.")] = Format.TABLE,
) -> None:
    """Run a class-incremental benchmark."""
    given = {name: value for name, value in locals().items() if value is not None}
    overrides = _overrides({k: v for k, v in given.items() if k not in NOT_OPTIONS})
    if config is None and data is None:
        raise BadParameter("give --data or --config; try --data digits.")

    from rich.console import Console

    from cambium.experiments.configs import one_per_seed
    from cambium.experiments.run_folder import PLOT
    from cambium.experiments.runner import execute
    from cambium.report import plots, tables

    runs, results = one_per_seed(config, overrides), []
    if dry_run:
        resolved = runs[0].resolved() | {"seed": [options.seed for options in runs]}
        print(json.dumps(resolved, indent=2))
        return
    for result in execute(runs, RUNS_FOLDER):
        assert result.folder is not None
        results.append(result)
        plots.save_accuracy_plot(result, result.folder / PLOT)
        if output is Format.JSON:
            print(result.to_json(indent=None))
        else:
            print(tables.title(result), end="\n\n")
            Console().print(tables.stage_table(result))
            print(f"\n{tables.summary(result)}\n\nResults, plot and model: {result.folder}\n")
    if len(results) > 1 and output is Format.TABLE:
        print(tables.over_seeds(results))


def _overrides(flags: dict[str, Any]) -> dict[str, Any]:
    if "seed" in flags:
        flags["seed"] = ",".join(flags["seed"])
    for name in {"seed", "stage_sizes", "class_order"} & set(flags):
        flags[name] = next(csv.reader([" ".join(flags[name].split())], skipinitialspace=True))
    if "assignments" in flags:
        flags["settings"] = dict(map(_assignment, flags.pop("assignments")))
    return flags


def _assignment(text: str) -> tuple[str, Any]:
    """A value is JSON if it can be, as in `milestones=[10,20]`, and text otherwise."""
    key, equals, value = text.partition("=")
    if not equals:
        raise BadParameter(f"--set takes KEY=VALUE, not {text!r}.")
    key = key.strip().replace("-", "_")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value.strip()
