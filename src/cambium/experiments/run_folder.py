"""A run's output: results, predictions, the model, and a checkpoint while it is unfinished."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from cambium.data.images import ImageSet
from cambium.engine import distributed
from cambium.errors import CambiumError, some
from cambium.experiments.evaluation import StageEvaluation
from cambium.experiments.results import Result, StageResult
from cambium.model.model import Model
from cambium.store import fingerprints, versions
from cambium.store.documents import read_json
from cambium.store.files import PARTIAL, exclusively, inside, write_atomically
from cambium.store.spreadsheets import as_csv

RESULTS, PREDICTIONS, PLOT, MODEL = "results.json", "predictions.csv", "accuracy.png", "model"
CHECKPOINT, BOARD = ".checkpoint", "tensorboard"
PROGRESS, ONLINE_PLOT = "progress.json", "online.png"
COLUMNS = ("image", "label", "predicted", "confidence")
MODEL_NOTE = "benchmark run"
"""The note of every version that a run saves as its final model."""


def identity(settings: dict[str, Any]) -> str:
    """Equal for runs of one experiment, on whichever machine and wherever its data lies."""
    portable = {"machine": None, "data": settings["data"]["fingerprint"]}
    return fingerprints.of_json(settings | portable)


def is_finished(path: Path) -> bool:
    return (path / RESULTS).exists() and not (path / CHECKPOINT).exists()


def result_files(path: Path) -> list[Path]:
    """Of a run's folder, its `results.json`, or a folder of seeds."""
    found = (
        [path] if path.is_file() else [*path.glob(RESULTS), *sorted(path.glob(f"seed-*/{RESULTS}"))]
    )
    if not found:
        raise CambiumError(f"There is no finished run in {path}.")
    return found


def holds_results(path: Path) -> bool:
    """Whether the folder's `results.json` is that of a run, of either track."""
    with contextlib.suppress(CambiumError, OSError, ValueError, KeyError, TypeError):
        return "cambium" in read_json(path / RESULTS)["settings"]
    return False


def refuse_foreign(path: Path, names: list[str]) -> None:
    """Refuses to replace these files of a folder, which no run wrote."""
    if names:
        raise CambiumError(
            f"{path} holds {some(names)}, which no run wrote and --overwrite does not replace. "
            "Choose another --out, or move what is in the way."
        )


def require_own_model(path: Path) -> None:
    """Refuses a run's folder whose model has any version that a run did not save."""
    model = path / MODEL
    for number in reversed(versions.versions(model)):
        if (note := versions.read_manifest(model, number).note) != MODEL_NOTE:
            raise CambiumError(
                f"Version {number} of {model} ({note or 'no note'}) was not saved by a run, and "
                "this run would replace it. Choose another folder, or move the model."
            )


def require_own_files(path: Path) -> None:
    """Refuses a folder in which a run would replace anything that no run wrote."""
    for name in (MODEL, CHECKPOINT, f"{CHECKPOINT}/{MODEL}", BOARD):
        inside(path, name)
    versions.require_writable(path / MODEL)
    require_own_model(path)
    foreign = [
        f"{CHECKPOINT}/{entry.name}"
        for entry in sorted((path / CHECKPOINT).glob("*"))
        if entry.name not in (PROGRESS, MODEL) and entry.suffix != PARTIAL
    ]
    if not holds_results(path):
        foreign += [name for name in (RESULTS, PLOT, ONLINE_PLOT) if (path / name).exists()]
    if (path / PREDICTIONS).exists() and not _are_predictions(path / PREDICTIONS):
        foreign.append(PREDICTIONS)
    refuse_foreign(path, foreign)


def _are_predictions(file: Path) -> bool:
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        return lines.readline(100).strip() == ",".join(COLUMNS)


class Progress(BaseModel):
    identity: str
    stages: list[StageResult] = []
    written: bool = False
    """Whether the results and the model beside the checkpoint are this attempt's."""


class RunFolder:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.identity = path, identity(settings)
        self.checkpoint = path / CHECKPOINT
        self._progress = self.checkpoint / PROGRESS

    @contextlib.contextmanager
    def claimed(self, overwrite: bool) -> Iterator[None]:
        """Keeps other runs out. Another experiment's files stay unless `overwrite` is set."""
        with contextlib.ExitStack() as held:
            distributed.on_main_process(lambda: self._claim(held, overwrite))
            yield
            distributed.all_gather(None)  # no other process reads the checkpoint any more
            distributed.on_main_process(lambda: shutil.rmtree(self.checkpoint))

    def _claim(self, held: contextlib.ExitStack, overwrite: bool) -> None:
        held.enter_context(exclusively(self.path))
        require_own_files(self.path)
        if not overwrite:
            self._require_ours()
        if overwrite or not self._is_ours(self._read_progress()):
            shutil.rmtree(self.checkpoint, ignore_errors=True)
            self._write_progress([])

    def finished(self) -> Result | None:
        """This experiment's earlier result."""
        with contextlib.suppress(CambiumError, OSError, KeyError, TypeError):
            result = Result.read(self.path / RESULTS)
            return result if identity(result.settings) == self.identity else None
        return None

    def finished_but_for_baseline(self) -> Result | None:
        """This experiment's result, if its run was stopped after writing it."""
        progress = self._read_progress()
        return self.finished() if progress and progress.written else None

    def stages_done(self) -> list[StageResult]:
        """As far as the checkpoint's model has come, which its version's note says."""
        progress, saved = self._read_progress(), versions.versions(self.checkpoint / MODEL)
        if not (progress and saved):
            return []
        note = versions.read_manifest(self.checkpoint / MODEL, saved[-1]).note
        return progress.stages[: int(note)] if note.isdecimal() else []

    def save_stage(self, model: Model, stages: list[StageResult]) -> None:
        """The stages go first, so the checkpoint's model is never ahead of them."""
        self._write_progress(stages)
        model.save(self.checkpoint / MODEL, note=str(len(stages)), overwrite=True)
        versions.prune(self.checkpoint / MODEL, 1)

    def finish(self, model: Model, result: Result, test: ImageSet, found: StageEvaluation) -> None:
        """`results.json` goes last: with it the run is complete."""
        keep = versions.KEPT_VERSIONS if self.finished() else 1
        with versions.locked(self.path / MODEL):
            require_own_model(self.path)  # it may have been updated while the run went on
            model.save(self.path / MODEL, note=MODEL_NOTE, overwrite=True)
            versions.prune(self.path / MODEL, keep)
        write_atomically(self.path / PREDICTIONS, _predictions(test, found))
        self.write_result(result)
        self._write_progress([], written=True)

    def write_result(self, result: Result) -> None:
        write_atomically(self.path / RESULTS, result.to_json().encode())

    def _require_ours(self) -> None:
        progress = self._read_progress()
        if self._is_ours(progress):
            return
        outputs = () if self.finished() else (RESULTS, PREDICTIONS, PLOT, MODEL)
        theirs = [name for name in outputs if (self.path / name).exists()]
        if progress and progress.stages:
            theirs.append("the checkpoint")
        if theirs:
            raise CambiumError(
                f"{self.path} holds {some(theirs)} of a run with other settings or data. "
                "Choose another --out, or replace them with --overwrite."
            )

    def _is_ours(self, progress: Progress | None) -> bool:
        return progress is not None and progress.identity == self.identity

    def _read_progress(self) -> Progress | None:
        with contextlib.suppress(CambiumError, OSError, ValueError):
            return Progress.model_validate(read_json(self._progress))
        return None

    def _write_progress(self, stages: list[StageResult], written: bool = False) -> None:
        content = Progress(identity=self.identity, stages=stages, written=written).model_dump()
        write_atomically(self._progress, json.dumps(content).encode())


def _predictions(test: ImageSet, found: StageEvaluation) -> bytes:
    columns = (test.sources, test.labels.tolist(), found.predicted.tolist(), found.confidences)
    rows = [
        (source.name, test.classes[label], test.classes[best], f"{confidence:.4f}")
        for source, label, best, confidence in zip(*columns, strict=True)
    ]
    return as_csv([COLUMNS, *rows]).encode(errors="backslashreplace")
