"""Maintaining a model: `cambium remove`, `rename`, `info`, `history`, `rollback` and `purge`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter

import cambium
from cambium.cli import flags
from cambium.cli.flags import Format, flag, text
from cambium.errors import counted, some

log = logging.getLogger(__name__)


def remove(
    folder: flags.Folder,
    classes: Annotated[
        list[str] | None, Argument(metavar="[CLASS]...", help="Classes to remove.")
    ] = None,
    photos: Annotated[
        list[Path] | None, text("PATH", "A photo to remove, or a folder of them.", "--photo")
    ] = None,
    inexact: Annotated[
        bool, flag("--inexact", "Drop a class even if its photos must leave a trace.")
    ] = False,
    erase: Annotated[bool, flag("--purge", "Then purge earlier versions and the cache.")] = False,
    method: flags.OwnMethod = None,
    weights: flags.Weights = None,
) -> None:
    """Forget classes or single photos, as if they had never been learnt."""
    if not classes and not photos:
        raise BadParameter("give a CLASS or a --photo.")
    what = [some(classes or []), "single photos" * bool(photos)]
    note = f"removed {' and '.join(filter(None, what))}"
    with cambium.editing(folder, note, method=method, weights=weights) as model:
        removal = model.remove(classes or (), photos=photos or (), inexact=inexact)
    if removal.not_learnt:
        log.warning("Not in the ledger, so not removed: %s.", some(removal.not_learnt))
    gone = f" and {some([repr(name) for name in removal.classes])}" * bool(removal.classes)
    print(f"Removed {counted(removal.photos, 'photo')}{gone}.")
    if erase:
        purge(folder)
    else:
        print("Earlier versions and the cache hold their features until `cambium purge`.")


def rename(
    folder: flags.Folder,
    old: Annotated[str, Argument(metavar="OLD", help="The class.")],
    new: Annotated[str, Argument(metavar="NEW", help="Its new name.")],
    method: flags.OwnMethod = None,
    weights: flags.Weights = None,
) -> None:
    """Rename a class. Photos under the old name count as the new from then on."""
    with cambium.editing(
        folder, f"renamed {old} to {new}", method=method, weights=weights
    ) as model:
        model.rename(old, new)
    print(f"Renamed {old!r} to {new!r}.")


def info(folder: flags.Folder, output: flags.Output = Format.TABLE) -> None:
    """Describe a model, and check its files."""
    from cambium.report.service import info_report

    found = cambium.info(folder)
    flags.print_json(found) if output is Format.JSON else print(info_report(found))


def history(folder: flags.Folder, output: flags.Output = Format.TABLE) -> None:
    """List the versions that a model keeps."""
    from cambium.report.service import history_table

    found = cambium.history(folder)
    flags.print_json(found) if output is Format.JSON else print(history_table(found))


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
