"""The commands that edit, inspect, share, merge and export a saved model."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter

import cambium
from cambium import defaults
from cambium.cli import flags
from cambium.cli.flags import (
    MODEL_OPTIONS,
    Format,
    option,
    switch,
    with_flags,
)
from cambium.errors import counted, some

log = logging.getLogger(__name__)

Overwrite = Annotated[bool, switch("--overwrite", "Replace what is there.")]


@with_flags(MODEL_OPTIONS, "weights")
def remove(
    folder: flags.Folder,
    classes: Annotated[
        list[str] | None, Argument(metavar="[CLASS]...", help="Classes to remove.")
    ] = None,
    photos: Annotated[
        list[Path] | None, option("PATH", "A photo to remove, or a folder of them.", "--photo")
    ] = None,
    inexact: Annotated[
        bool, switch("--inexact", "Drop a class even if its photos must leave a trace.")
    ] = False,
    erase: Annotated[bool, switch("--purge", "Then purge earlier versions and the cache.")] = False,
    method: flags.SavedMethod = None,
    **options: Any,
) -> None:
    """Forget classes or single photos, as if they had never been learnt."""
    if not classes and not photos:
        raise BadParameter("give a CLASS or a --photo.")
    what = [some(classes or []), "single photos" if photos else ""]
    note = f"removed {' and '.join(filter(None, what))}"
    with cambium.editing(folder, note, method=method, **options) as model:
        removal = model.remove(classes or (), photos=photos or (), inexact=inexact)
    if removal.not_learnt:
        log.warning("Not in the ledger, so not removed: %s.", some(removal.not_learnt))
    gone = f" and {some([repr(name) for name in removal.classes])}" if removal.classes else ""
    print(f"Removed {counted(removal.photos, 'photo')}{gone}.")
    if erase:
        purge(folder)
    else:
        print("Earlier versions and the cache hold their features until `cambium purge`.")


@with_flags(MODEL_OPTIONS, "weights")
def rename(
    folder: flags.Folder,
    old: Annotated[str, Argument(metavar="OLD", help="The class.")],
    new: Annotated[str, Argument(metavar="NEW", help="Its new name.")],
    method: flags.SavedMethod = None,
    **options: Any,
) -> None:
    """Rename a class. Photos under the old name count as the new from then on."""
    with cambium.editing(folder, f"renamed {old} to {new}", method=method, **options) as model:
        model.rename(old, new)
    print(f"Renamed {old!r} to {new!r}.")


def info(folder: flags.Folder, output: flags.Output = Format.TABLE) -> None:
    """Describe a model, and check its files."""
    from cambium.report.service import info_report

    facts = cambium.info(folder)
    if output is Format.JSON:
        flags.print_json(facts)
    else:
        print(info_report(facts))


def history(folder: flags.Folder, output: flags.Output = Format.TABLE) -> None:
    """List the versions that a model keeps."""
    from cambium.report.service import history_table

    entries = cambium.history(folder)
    if output is Format.JSON:
        flags.print_json(entries)
    else:
        print(history_table(entries))


def rollback(
    folder: flags.Folder,
    version: Annotated[
        int | None,
        Argument(metavar="[VERSION]", help="By default, the one before the last change."),
    ] = None,
) -> None:
    """Return to an earlier version. The present one stays in the history."""
    print(f"{folder} is now as it was in version {cambium.rollback(folder, version)}.")


def purge(folder: flags.Folder) -> None:
    """Erase a model's earlier versions, and its backbone's cached features."""
    purged = cambium.purge(folder)
    print(
        f"Erased {counted(purged.versions, 'earlier version')} and "
        f"{purged.cache_bytes / 1e6:.1f} MB of cached features."
    )


@with_flags(MODEL_OPTIONS, "weights")
def share(
    folder: flags.Folder,
    out: Annotated[Path, Argument(metavar="OUT", help="The copy's folder.")],
    with_ledger: Annotated[
        bool, switch("--with-ledger", "Include each photo's features, and any stored photos.")
    ] = False,
    self_contained: flags.SelfContained = False,
    allow_small_classes: Annotated[
        bool, switch("--allow-small-classes", "Share classes of one or two photos too.")
    ] = False,
    overwrite: Overwrite = False,
    method: flags.SavedMethod = None,
    **options: Any,
) -> None:
    """Copy a model for others: its newest version, with statistics only."""
    model = cambium.share(
        folder,
        out,
        with_ledger=with_ledger,
        self_contained=self_contained,
        allow_small_classes=allow_small_classes,
        overwrite=overwrite,
        method=method,
        **options,
    )
    content = "with its ledger" if with_ledger else "without the ledger's features"
    print(f"Wrote {out}: {counted(len(model.classes), 'class')}, {content}.")


@with_flags(MODEL_OPTIONS, "weights")
def merge(
    folders: Annotated[list[Path], Argument(metavar="MODEL...", help="Two or more models.")],
    out: Annotated[Path, option("MODEL", "A new folder, or one of the models.")],
    overwrite: Overwrite = False,
    method: flags.SavedMethod = None,
    **options: Any,
) -> None:
    """Merge models into one that has learnt all their photos."""
    from cambium.store import versions

    with versions.locked(out):
        model = cambium.merge(folders, method=method, **options)
        note = f"merged {counted(len(folders), 'model')}"
        version = model.save(out, note=note, overwrite=overwrite)
    photos = counted(sum(model.photos.values()), "photo")
    print(f"Saved {out} as version {version}: {counted(len(model.classes), 'class')}, {photos}.")


@with_flags(MODEL_OPTIONS, "weights")
def export(
    folder: flags.Folder,
    file: Annotated[Path, Argument(metavar="FILE", help="The ONNX file to write.")],
    unknown: Annotated[
        float | None,
        option("RATE", f"The false-rejection rate.  [default: {defaults.FALSE_REJECTIONS}]"),
    ] = None,
    overwrite: Overwrite = False,
    method: flags.SavedMethod = None,
    **options: Any,
) -> None:
    """Write one ONNX file with preprocessing, confidence and class names inside."""
    write = cambium.export  # a missing extra is reported before the model is loaded
    model = cambium.load(folder, method=method, **options, device="cpu")
    rate = write(model, file, unknown=unknown, overwrite=overwrite)
    if rate is None:
        log.warning("Too few held-out photos to answer 'unknown'; see `cambium calibrate`.")
    elif model.calibration.outdated:
        log.warning("The calibration is older than the last change; see `cambium calibrate`.")
    threshold = f", unknown at {100 * rate:.3g}% false rejections" if rate else ""
    print(f"Wrote {file}: {counted(len(model.classes), 'class')}{threshold}.")
