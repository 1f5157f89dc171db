"""The commands that apply a model to photos: predict, evaluate and calibrate."""

import logging
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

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
from cambium.errors import CambiumError, counted, some

log = logging.getLogger(__name__)

Data = Annotated[
    str, Argument(metavar="DATA", help="Labelled photos; of train/ and test/, the second.")
]


class Listing(StrEnum):
    """How predictions are printed."""

    TABLE = "table"
    JSON = "json"
    CSV = "csv"


@with_flags(RUN_OPTIONS, "skip_unreadable")
@with_flags(MODEL_OPTIONS, "weights", "precision", "device", "cache")
def predict(
    folder: flags.Folder,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, or folders to search.")],
    top_k: Annotated[int, Option(metavar="K", min=1, help="Classes to give for each image.")] = 1,
    unknown: flags.Unknown = None,
    among: Annotated[
        list[str] | None,
        option("CLASS", "Predict only this class; repeat it for each of a task's."),
    ] = None,
    output: Annotated[Listing, Option("--format", help="What to print.")] = Listing.TABLE,
    method: flags.SavedMethod = None,
    **options: Any,
) -> None:
    """Name the class of each image."""
    from cambium.report import service

    reading = _pop_reading(options)
    model = cambium.load(folder, method=method, **options)
    predictions = model.predict(paths, top_k=top_k, unknown=unknown, among=among, **reading)
    if model.calibration.basis == "none":
        log.warning("This model's confidences are not calibrated; see `cambium calibrate`.")
    elif model.calibration.outdated:
        log.warning(
            "This model's calibration is older than its last change; see `cambium calibrate`."
        )
    if output is Listing.TABLE:
        print(service.predictions_table(predictions))
    else:
        write = service.predictions_json if output is Listing.JSON else service.predictions_csv
        print(write(predictions, ranked=top_k > 1))


@with_flags(READ_OPTIONS)
@with_flags(RUN_OPTIONS, "skip_unreadable")
@with_flags(MODEL_OPTIONS, "weights", "precision", "device", "cache")
def evaluate(
    folder: flags.Folder,
    data: Data,
    unknown: flags.Unknown = None,
    plot: Annotated[Path | None, option("FILE", "Plot the confusions into this file.")] = None,
    no_plot: Annotated[bool, switch("--no-plot", "Write no plot, even with --plot.")] = False,
    overwrite: Annotated[bool, switch("--overwrite", "Let the plot replace a file.")] = False,
    output: flags.Output = Format.TABLE,
    method: flags.SavedMethod = None,
    **options: Any,
) -> None:
    """Measure accuracy per class on labelled photos."""
    from cambium.report import service

    if plot and not no_plot:
        from cambium.report import plots
        from cambium.store import figures

        figures.require_plot_name(plot)
        if os.path.lexists(plot) and not overwrite:
            raise CambiumError(f"{plot} exists. Choose another name, or give --overwrite.")
    reading = _pop_reading(options)
    model = cambium.load(folder, method=method, **options)
    evaluation = cambium.evaluate(model, data, unknown=unknown, **reading)
    if evaluation.never_learnt:
        log.warning(
            "Never learnt, so not in the accuracy: %s.", some(list(evaluation.never_learnt))
        )
    if evaluation.already_learnt:
        log.warning(
            "The model has learnt %d of these photos, which flatters it.", evaluation.already_learnt
        )
    if output is Format.JSON:
        flags.print_json(evaluation)
    else:
        print(service.evaluation_report(evaluation))
    if evaluation.photos and plot and not no_plot:
        plots.save_confusion_plot(evaluation, plot)
        log.warning("The confusion plot is %s.", plot)


@with_flags(READ_OPTIONS)
@with_flags(RUN_OPTIONS, "skip_unreadable")
@with_flags(MODEL_OPTIONS, "weights", "device", "cache")
def calibrate(
    folder: flags.Folder,
    data: Data,
    method: flags.SavedMethod = None,
    **options: Any,
) -> None:
    """Fit confidences and the unknown threshold to held-out photos."""
    reading = _pop_reading(options)
    with cambium.editing(folder, "calibrated", method=method, **options) as model:
        photos = cambium.calibrate(model, data, **reading)
    print(f"Calibrated on {counted(photos, 'photo')}.")


def _pop_reading(options: dict[str, Any]) -> dict[str, Any]:
    """Take out the options about the photos, leaving those about the model."""
    from cambium.data.read_options import ReadOptions

    names = [*ReadOptions.model_fields, "skip_unreadable"]
    return {name: options.pop(name) for name in names if name in options}
