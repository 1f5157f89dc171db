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
from cambium.experiments.examining import Examination
from cambium.experiments.results import Result, StageResult
from cambium.model import Model
from cambium.store import fingerprints, versions
from cambium.store.documents import read_json
from cambium.store.files import exclusively, inside, write_atomically
from cambium.store.spreadsheets import as_csv

RESULTS, PREDICTIONS, PLOT, MODEL = "results.json", "predictions.csv", "accuracy.png", "model"
CHECKPOINT, BOARD = ".checkpoint", "tensorboard"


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


class Progress(BaseModel):
    identity: str
    stages: list[StageResult] = []


class RunFolder:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.identity = path, identity(settings)
        self.checkpoint = path / CHECKPOINT
        self._progress = self.checkpoint / "progress.json"

    @contextlib.contextmanager
    def claimed(self, overwrite: bool) -> Iterator[None]:
        """Keeps other runs out. Another experiment's files stay unless `overwrite` is set."""
        with contextlib.ExitStack() as held:
            distributed.led(lambda: self._claim(held, overwrite))
            yield
            distributed.gathered(None)  # no other process reads the checkpoint any more
            distributed.led(lambda: shutil.rmtree(self.checkpoint))

    def _claim(self, held: contextlib.ExitStack, overwrite: bool) -> None:
        held.enter_context(exclusively(self.path))
        for name in (MODEL, CHECKPOINT, f"{CHECKPOINT}/{MODEL}", BOARD):
            inside(self.path, name)
        if not overwrite:
            self._require_ours()
        versions.require_writable(self.path / MODEL)
        if overwrite or not self._is_ours(self._read_progress()):
            shutil.rmtree(self.checkpoint, ignore_errors=True)
            self._write_progress([])

    def finished(self) -> Result | None:
        """This experiment's earlier result."""
        with contextlib.suppress(CambiumError, OSError, KeyError, TypeError):
            result = Result.read(self.path / RESULTS)
            return result if identity(result.settings) == self.identity else None
        return None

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
        model.save(self.checkpoint / MODEL, keep=1, note=str(len(stages)), overwrite=True)

    def finish(self, model: Model, result: Result, test: ImageSet, found: Examination) -> None:
        """`results.json` goes last: with it the run is complete."""
        keep = versions.KEPT_VERSIONS if self.finished() else 1
        model.save(self.path / MODEL, keep=keep, note="benchmark run", overwrite=True)
        write_atomically(self.path / PREDICTIONS, _predictions(test, found))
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

    def _write_progress(self, stages: list[StageResult]) -> None:
        content = Progress(identity=self.identity, stages=stages).model_dump()
        write_atomically(self._progress, json.dumps(content).encode())


def _predictions(test: ImageSet, found: Examination) -> bytes:
    columns = (test.sources, test.labels.tolist(), found.predicted.tolist(), found.confidences)
    rows = [
        (source.name, test.classes[label], test.classes[best], f"{confidence:.4f}")
        for source, label, best, confidence in zip(*columns, strict=True)
    ]
    heading = ("image", "label", "predicted", "confidence")
    return as_csv([heading, *rows]).encode(errors="backslashreplace")
