"""Models that leave their place: `cambium share`, `merge` and `export`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument

import cambium
from cambium import defaults
from cambium.cli import flags
from cambium.cli.flags import flag, text
from cambium.errors import counted

log = logging.getLogger(__name__)

Overwrite = Annotated[bool, flag("--overwrite", "Replace what is there.")]


def share(
    folder: flags.Folder,
    out: Annotated[Path, Argument(metavar="OUT", help="The copy's folder.")],
    with_ledger: Annotated[
        bool, flag("--with-ledger", "Include each photo's features, and any stored photos.")
    ] = False,
    self_contained: flags.SelfContained = False,
    allow_small_classes: Annotated[
        bool, flag("--allow-small-classes", "Share classes of one or two photos too.")
    ] = False,
    overwrite: Overwrite = False,
    method: flags.OwnMethod = None,
    weights: flags.Weights = None,
) -> None:
    """Copy a model for others: its newest version, with statistics only."""
    model = cambium.share(**locals())
    content = "with its ledger" if with_ledger else "without the ledger's features"
    print(f"Wrote {out}: {counted(len(model.classes), 'class')}, {content}.")


def merge(
    folders: Annotated[list[Path], Argument(metavar="MODEL...", help="Two or more models.")],
    out: Annotated[Path, text("MODEL", "A new folder, or one of the models.")],
    overwrite: Overwrite = False,
    method: flags.OwnMethod = None,
    weights: flags.Weights = None,
) -> None:
    """Merge models into one that has learnt all their photos."""
    from cambium.store import versions

    with versions.locked(out):
        model = cambium.merge(folders, method=method, weights=weights)
        note = f"merged {counted(len(folders), 'model')}"
        version = model.save(out, note=note, overwrite=overwrite)
    photos = counted(sum(model.photos.values()), "photo")
    print(f"Saved {out} as version {version}: {counted(len(model.classes), 'class')}, {photos}.")


def export(
    folder: flags.Folder,
    file: Annotated[Path, Argument(metavar="FILE", help="The ONNX file to write.")],
    unknown: Annotated[
        float | None,
        text("RATE", f"The false-rejection rate.  [default: {defaults.FALSE_REJECTIONS}]"),
    ] = None,
    overwrite: Overwrite = False,
    method: flags.OwnMethod = None,
    weights: flags.Weights = None,
) -> None:
    """Write one ONNX file with preprocessing, confidence and class names inside."""
    write = cambium.export  # a missing extra is reported before the model is loaded
    model = cambium.load(folder, method=method, weights=weights, device="cpu")
    rate = write(model, file, unknown=unknown, overwrite=overwrite)
    if rate is None:
        log.warning("Too few held-out photos to answer 'unknown'; see `cambium calibrate`.")
    elif model.calibration.outdated:
        log.warning("The calibration is older than the last change; see `cambium calibrate`.")
    threshold = f", unknown at {100 * rate:.3g}% false rejections" if rate else ""
    print(f"Wrote {file}: {counted(len(model.classes), 'class')}{threshold}.")
