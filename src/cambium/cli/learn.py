"""The command that creates or updates a model: learn."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter

import cambium
from cambium.cli import flags
from cambium.cli.flags import (
    MODEL_OPTIONS,
    READ_OPTIONS,
    RUN_OPTIONS,
    Format,
    option,
    switch,
    with_flags,
)
from cambium.errors import counted


@with_flags(READ_OPTIONS)
@with_flags(RUN_OPTIONS, "skip_unreadable", "method")
@with_flags(MODEL_OPTIONS)
def learn(
    folder: flags.Folder,
    data: Annotated[
        str | None,
        Argument(metavar="DATA", help="A folder, an archive or a table of labelled photos."),
    ] = None,
    check: Annotated[
        str | None, option("HOLDOUT", "Refuse an update that harms old classes on these photos.")
    ] = None,
    max_drop: Annotated[
        float | None, option("N", "Points that they, or one of them, may lose.  [default: 0]")
    ] = None,
    dry_run: Annotated[bool, switch("--dry-run", "Report, and change nothing.")] = False,
    restore: Annotated[
        list[str] | None, option("CLASS", "Take up a removed or renamed class, or removed photos.")
    ] = None,
    relabel: Annotated[
        bool, switch("--relabel", "Allow dropping classes by relabelling most of the photos.")
    ] = False,
    classifier: Annotated[
        str | None, option("CLASSIFIER", "Start from a timm or torchvision classifier.", "--from")
    ] = None,
    labels: Annotated[Path | None, option("FILE", "Its outputs' names, one on each line.")] = None,
    plan: Annotated[str | None, option("STAGES,CLASSES", "For a method that must know.")] = None,
    self_contained: flags.SelfContained = False,
    keep: Annotated[
        int | None, option("N", "Versions to keep from now on.  [default: 5]", min=1)
    ] = None,
    output: flags.Output = Format.TABLE,
    **options: Any,
) -> None:
    """Create a model, or teach it more classes and photos."""
    if data is None and classifier is None:
        raise BadParameter("give DATA, the photos to learn.")
    options |= flags.given(restore=restore, classifier=classifier, labels=labels)
    options |= flags.given(plan=_parse_plan(plan))

    from cambium.report.service import update_report

    show = flags.print_json if output is Format.JSON else lambda each: print(update_report(each))
    try:
        report = cambium.learn(
            folder,
            data,
            check=check,
            max_drop=max_drop,
            dry_run=dry_run,
            relabel=relabel,
            self_contained=self_contained,
            keep=keep,
            **options,
        )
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


def _parse_plan(plan: str | None) -> tuple[int, ...] | None:
    if plan is None:
        return None
    numbers = [part.strip() for part in plan.split(",")]
    if len(numbers) != 2 or not all(part.isdecimal() and int(part) for part in numbers):
        raise BadParameter(f"--plan takes two numbers, such as 10,100, not {plan!r}.")
    return tuple(map(int, numbers))
