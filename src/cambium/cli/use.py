"""Using a model: `cambium predict`, `evaluate` and `calibrate`."""

import logging
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import cambium
from cambium.cli import flags
from cambium.cli.flags import Format, flag, given, text
from cambium.errors import CambiumError, counted, some

log = logging.getLogger(__name__)

Data = Annotated[
    str, Argument(metavar="DATA", help="Labelled photos; of train/ and test/, the second.")
]


class Listing(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


def predict(
    folder: flags.Folder,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, or folders to search.")],
    top_k: Annotated[int, Option(metavar="K", min=1, help="Classes to give for each image.")] = 1,
    unknown: flags.Unknown = None,
    among: Annotated[
        list[str] | None, text("CLASS", "Predict only this class; repeat it for each of a task's.")
    ] = None,
    skip_unreadable: flags.SkipUnreadable = None,
    output: Annotated[Listing, Option("--format", help="What to print.")] = Listing.TABLE,
    method: flags.OwnMethod = None,
    weights: flags.Weights = None,
    precision: flags.Precision = None,
    device: flags.Device = None,
    cache: flags.Cache = None,
) -> None:
    """Name the class of each image."""
    from cambium.report import service

    runtime = given(precision=precision, device=device, cache=cache)
    model = cambium.load(folder, method=method, weights=weights, **runtime)
    found = model.predict(
        paths, top_k=top_k, unknown=unknown, among=among, skip_unreadable=bool(skip_unreadable)
    )
    if model.calibration.basis == "none":
        log.warning("This model's confidences are not calibrated; see `cambium calibrate`.")
    elif model.calibration.outdated:
        log.warning(
            "This model's calibration is older than its last change; see `cambium calibrate`."
        )
    if output is Listing.TABLE:
        print(service.predictions_table(found))
    else:
        write = service.predictions_json if output is Listing.JSON else service.predictions_csv
        print(write(found, ranked=top_k > 1))


def evaluate(
    folder: flags.Folder,
    data: Data,
    unknown: flags.Unknown = None,
    plot: Annotated[Path | None, text("FILE", "Plot the confusions into this file.")] = None,
    no_plot: Annotated[bool, flag("--no-plot", "Write no plot, even with --plot.")] = False,
    overwrite: Annotated[bool, flag("--overwrite", "Let the plot replace a file.")] = False,
    path_column: flags.PathColumn = None,
    label_column: flags.LabelColumn = None,
    split_column: flags.SplitColumn = None,
    class_level: flags.ClassLevel = None,
    skip_unreadable: flags.SkipUnreadable = None,
    output: flags.Output = Format.TABLE,
    method: flags.OwnMethod = None,
    weights: flags.Weights = None,
    precision: flags.Precision = None,
    device: flags.Device = None,
    cache: flags.Cache = None,
) -> None:
    """Measure accuracy per class on labelled photos."""
    from cambium.report import service

    if plot and not no_plot:
        from cambium.report import figures, plots

        figures.require_plot_name(plot)
        if os.path.lexists(plot) and not overwrite:
            raise CambiumError(f"{plot} exists. Choose another name, or give --overwrite.")
    runtime = given(precision=precision, device=device, cache=cache)
    model = cambium.load(folder, method=method, weights=weights, **runtime)
    found = cambium.evaluate(
        model,
        data,
        unknown=unknown,
        skip_unreadable=bool(skip_unreadable),
        path_column=path_column,
        label_column=label_column,
        split_column=split_column,
        class_level=class_level,
    )
    if found.never_learnt:
        log.warning("Never learnt, so not in the accuracy: %s.", some(list(found.never_learnt)))
    if found.already_learnt:
        log.warning(
            "The model has learnt %d of these photos, which flatters it.", found.already_learnt
        )
    if output is Format.JSON:
        flags.print_json(found)
    else:
        print(service.evaluation_report(found))
    if found.photos and plot and not no_plot:
        plots.save_confusion_plot(found, plot)
        log.warning("The confusion plot is %s.", plot)


def calibrate(
    folder: flags.Folder,
    data: Data,
    path_column: flags.PathColumn = None,
    label_column: flags.LabelColumn = None,
    split_column: flags.SplitColumn = None,
    class_level: flags.ClassLevel = None,
    skip_unreadable: flags.SkipUnreadable = None,
    method: flags.OwnMethod = None,
    weights: flags.Weights = None,
    device: flags.Device = None,
    cache: flags.Cache = None,
) -> None:
    """Fit confidences and the unknown threshold to held-out photos."""
    options = given(method=method, weights=weights, device=device, cache=cache)
    with cambium.editing(folder, "calibrated", **options) as model:
        photos = cambium.calibrate(
            model,
            data,
            skip_unreadable=bool(skip_unreadable),
            path_column=path_column,
            label_column=label_column,
            split_column=split_column,
            class_level=class_level,
        )
    print(f"Calibrated on {counted(photos, 'photo')}.")
