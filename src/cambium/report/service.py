"""The text that the commands on a saved model print: updates, predictions and evaluations."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

from cambium.errors import counted, printable, some
from cambium.store.spreadsheets import as_csv

if TYPE_CHECKING:  # `info` and `history` print without torch
    from cambium.model.predictor import Prediction
    from cambium.model.update_plan import Update
    from cambium.service.check import Check
    from cambium.service.estimates import ClassReport, Effect
    from cambium.service.evaluate import Evaluation
    from cambium.service.history import HistoryEntry
    from cambium.service.update import UpdateReport

UNKNOWN = "(unknown)"
OUTDATED = ", older than the last change"


def columns(rows: Sequence[Sequence[object]], right: Iterable[int] = ()) -> str:
    """Align rows, never wrapping them, so that a path can be copied. `right` lists columns."""
    cells = [[printable(str(cell).replace("\n", r"\n")) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    right = set(right)

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    return "\n".join("  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in cells)


def update_report(report: UpdateReport) -> str:
    """Describe what an update changed, and how well each class is known."""
    rows = [("Class", "Photos", "Recall (95% interval)", "Confused with", "")]
    parts = [
        _changes(report.update),
        columns([*rows, *map(_class_row, report.classes)], right=[1]) if report.classes else "",
        _effect(report.effect) if report.effect else "",
        "\n".join(f"Cannot be estimated. {gap}" for gap in report.not_estimated),
        _check(report.check) if report.check else "",
    ]
    return printable("\n\n".join(filter(None, parts)))


def predictions_table(predictions: Sequence[Prediction]) -> str:
    """Return a table with a row for each image."""

    def others(p: Prediction) -> str:
        return ", ".join(f"{name} {share:.1%}" for name, share in p.top[p.label is not None :])

    def answer(p: Prediction) -> str:
        return " ".join(filter(None, [p.label, UNKNOWN if p.unknown else ""]))

    rows = [
        (p.path, answer(p), f"{p.confidence:.1%}" if p.label else "", others(p))
        for p in predictions
    ]
    heading = ("Path", "Label", "Confidence", "Next best" if any(row[3] for row in rows) else "")
    return columns([heading, *rows], right=[2])


def predictions_json(predictions: Sequence[Prediction], ranked: bool) -> str:
    """Return a line of JSON for each image; `ranked` adds its best classes."""

    def line(p: Prediction) -> str:
        top = {"top": [{"label": name, "confidence": share} for name, share in p.top]}
        answer = {
            "path": p.path,
            "label": p.label,
            "confidence": p.confidence,
            "unknown": p.unknown,
        }
        return json.dumps(answer | top if ranked else answer)

    return "\n".join(map(line, predictions))


def predictions_csv(predictions: Sequence[Prediction], ranked: bool) -> str:
    """Return a CSV row for each image; `ranked` adds its best classes."""
    ranks = len(predictions[0].top) if ranked else 0
    heading = ["path", "label", "confidence"]
    heading += [f"{name}_{rank + 1}" for rank in range(ranks) for name in heading[1:]]

    def row(p: Prediction) -> list[str]:
        pairs = [(p.label or "", p.confidence), *p.top[:ranks]]
        cells = [cell for name, share in pairs for cell in (name, f"{share:.4f}")]
        return [p.path, *cells, "" if p.unknown is None else str(p.unknown).lower()]

    return as_csv([[*heading, "unknown"], *map(row, predictions)]).removesuffix("\n")


def evaluation_report(evaluation: Evaluation) -> str:
    """Return the accuracy of each class, and the overall figures."""
    rows = [
        (
            name,
            evaluation.photos[name],
            f"{accuracy:.1f}%",
            _counts(evaluation.confusions.get(name, {})),
        )
        for name, accuracy in evaluation.per_class.items()
    ]
    figures = {
        "Accuracy": evaluation.accuracy,
        "Calibration error": evaluation.calibration_error,
        "False rejections": evaluation.false_rejections,
        "False acceptances": evaluation.false_acceptances,
    }
    totals = [(name, f"{value:.1f}%") for name, value in figures.items() if value is not None]
    table = columns([("Class", "Photos", "Accuracy", "Confused with"), *rows], right=[1, 2])
    summary = columns(totals, right=[1])
    return f"{table}\n\n{summary}" if rows else summary


def history_table(entries: Sequence[HistoryEntry]) -> str:
    """Return a table of a model's versions."""

    def row(entry: HistoryEntry) -> tuple[object, ...]:
        if entry.time is None:
            return entry.version, "", "", "", entry.note
        time = f"{entry.time.astimezone():%Y-%m-%d %H:%M:%S}"
        return entry.version, time, entry.classes, entry.photos, entry.note

    heading = ("Version", "Time", "Classes", "Photos", "Change")
    return columns([heading, *map(row, entries)], right=[0, 2, 3])


def info_report(info: dict[str, Any]) -> str:
    """Describe a model and list its classes."""
    view = info["view"]
    settings = ", ".join(f"{k}={v}" for k, v in info["settings"].items())
    place = "inside the model" if info["self_contained"] else "from the hub"
    whole = view["squash"] and view["size"] == view["resize"]
    lines = {
        "Version": f"{info['version']}, of {info['time'].astimezone():%Y-%m-%d %H:%M}",
        "Method": f"{info['method']} ({settings})",
        "Backbone": f"{info['backbone']}, {place}",
        "View": f"{'the whole frame' if whole else 'the centre'} at {view['size']} pixels",
        "16-bit range": "{}..{}".format(*view["pixel_range"]) if view["pixel_range"] else "",
        "Reads data with": ", ".join(f"{k}={v}" for k, v in info["read_options"].items()),
        "Calibration": info["calibration"] + (OUTDATED if info["calibration_outdated"] else ""),
        "Classes": len(info["classes"]),
        "Photos": f"{info['photos']}, with the features of {info['photos_with_features']}",
        "Size": f"{info['bytes'] / 1e6:.1f} MB",
        "Renamed": ", ".join(f"{old} to {new}" for old, new in info["renamed"].items()),
        "Removed": ", ".join(info["removed"]),
    }
    facts = columns([line for line in lines.items() if line[1] != ""])
    return f"{facts}\n\n{columns([('Class', 'Photos'), *info['classes'].items()], right=[1])}"


def _changes(update: Update) -> str:
    fresh = update.images - sum(move.photos for move in update.relabelled)
    first = "Nothing new to learn."
    if update.images:
        first = f"New: {counted(fresh, 'photo')}, {counted(len(update.new_classes), 'class')}."
    if update.already_learnt:
        first += f" Already learnt: {counted(update.already_learnt, 'photo')}."
    lines = [first]
    for move in update.relabelled:
        lines.append(
            f"Relabelled {counted(move.photos, 'photo')} from {move.old!r} to {move.new!r}."
        )
    lines += [f"{name!r} has no photos left, and is no longer a class." for name in update.emptied]
    if update.skipped:
        lines.append(f"Skipped {counted(len(update.skipped), 'unreadable file')}.")
    return "\n".join([*lines, *update.notes])


def _class_row(report: ClassReport) -> tuple[str, ...]:
    recall = report.recall
    return (
        f"{report.name} (new)" if report.is_new else report.name,
        str(report.photos)
        if report.added == report.photos
        else f"{report.photos} (+{report.added})",
        f"{recall.value:3.0f}% ({recall.low:.0f}-{recall.high:.0f})" if recall else "not estimated",
        _counts(report.confused_with),
        "needs more photos" if report.needs_more_photos else "",
    )


def _effect(effect: Effect) -> str:
    which = "Old classes"
    if effect.classes < effect.untouched:
        which = f"The {effect.classes} old classes most at risk, of {effect.untouched}"
    harmed = ", ".join(f"{name} (-{points:.0f})" for name, points in effect.harmed.items())
    line = (
        f"{which}: {effect.before:.1f}% before, {effect.after:.1f}% after, cross-validated on "
        f"{effect.photos} photos."
    )
    return f"{line}\nLosing most points: {harmed}." if harmed else line


def _check(check: Check) -> str:
    parts = ["Check passed." if check.passed else "Check failed."]
    if check.before is not None:
        parts.append(
            f"Old classes: {check.before:.1f}% before, {check.after:.1f}% after, on "
            f"{counted(check.photos, 'held-out photo')}."
        )
    if check.new_classes is not None:
        parts.append(f"New classes: {check.new_classes:.1f}%.")
    if check.left_out:
        parts.append(f"Left out as learnt, or of an unknown class: {check.left_out}.")
    if check.losses:
        parts.append(f"Falling: {some(list(map(str, check.losses)), 10)}.")
    return " ".join(parts)


def _counts(counts: dict[str, int]) -> str:
    return some([f"{name} ({count})" for name, count in counts.items()], 3)
