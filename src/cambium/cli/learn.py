"""`cambium learn`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter

import cambium
from cambium import defaults
from cambium.cli import flags
from cambium.cli.flags import Format, flag, text
from cambium.errors import counted


def learn(
    folder: flags.Folder,
    data: Annotated[
        str | None,
        Argument(metavar="DATA", help="A folder, an archive or a table of labelled photos."),
    ] = None,
    check: Annotated[
        str | None, text("HOLDOUT", "Refuse an update that harms old classes on these photos.")
    ] = None,
    max_drop: Annotated[
        float | None, text("N", "Points that they, or one of them, may lose.  [default: 0]")
    ] = None,
    dry_run: Annotated[bool, flag("--dry-run", "Report, and change nothing.")] = False,
    restore: Annotated[
        list[str] | None, text("CLASS", "Take up a removed or renamed class, or removed photos.")
    ] = None,
    relabel: Annotated[
        bool, flag("--relabel", "Allow dropping classes by relabelling most of the photos.")
    ] = False,
    path_column: flags.PathColumn = None,
    label_column: flags.LabelColumn = None,
    split_column: flags.SplitColumn = None,
    class_level: flags.ClassLevel = None,
    skip_unreadable: flags.SkipUnreadable = None,
    classifier: Annotated[
        str | None, text("CLASSIFIER", "Start from a timm or torchvision classifier.", "--from")
    ] = None,
    labels: Annotated[Path | None, text("FILE", "Its outputs' names, one on each line.")] = None,
    method: flags.Method = None,
    backbone: flags.Backbone = None,
    weights: flags.Weights = None,
    preprocess: flags.Preprocess = None,
    image_size: flags.ImageSize = None,
    whole_frame: flags.WholeFrame = None,
    view: flags.View = None,
    assignments: flags.Assignments = None,
    plan: Annotated[str | None, text("STAGES,CLASSES", "For a method that must know.")] = None,
    seed: Annotated[int | None, text("S", f"[default: {defaults.SEED}]")] = None,
    self_contained: flags.SelfContained = False,
    keep: Annotated[
        int | None, text("N", "Versions to keep from now on.  [default: 5]", min=1)
    ] = None,
    precision: flags.Precision = None,
    device: flags.Device = None,
    micro_batch: flags.MicroBatch = None,
    cache: flags.Cache = None,
    progress: flags.Progress = None,
    output: flags.Output = Format.TABLE,
) -> None:
    """Create a model, or teach it more classes and photos."""
    changed = {
        "settings": flags.assigned(assignments),
        "view": flags.assigned(view),
        "plan": _plan(plan),
    }
    options = flags.given(
        **locals() | changed | dict.fromkeys(("changed", "assignments", "output"))
    )
    if data is None and classifier is None:
        raise BadParameter("give DATA, the photos to learn.")

    from cambium.report.service import update_report

    show = flags.print_json if output is Format.JSON else lambda found: print(update_report(found))
    try:
        report = cambium.learn(**options)
    except cambium.RejectedError as error:
        show(error.report)
        raise
    if data is None and output is Format.TABLE and report.version:
        print(f"Imported {counted(len(cambium.info(folder)['classes']), 'class')}.")
    else:
        show(report)
    if output is Format.TABLE:
        saved = f"Saved {folder} as version {report.version}."
        print(f"\n{saved if report.version else 'Nothing was saved.'}")


def _plan(plan: str | None) -> tuple[int, ...] | None:
    if plan is None:
        return None
    numbers = [part.strip() for part in plan.split(",")]
    if len(numbers) != 2 or not all(part.isdecimal() and int(part) for part in numbers):
        raise BadParameter(f"--plan takes two numbers, such as 10,100, not {plan!r}.")
    return tuple(map(int, numbers))
