"""A run's folder: which experiment it holds, its lock, and when a run may resume or replace it."""

from __future__ import annotations

import contextlib
import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

from cambium.data.read_options import flag
from cambium.errors import CambiumError, some
from cambium.experiments.results import RESULTS, Result, StageResult
from cambium.store import fingerprints, versions
from cambium.store.documents import read_json
from cambium.store.files import PARTIAL, exclusively, inside, write_atomically
from cambium.store.spreadsheets import as_csv

if TYPE_CHECKING:
    from cambium.data.images import ImageSet
    from cambium.experiments.evaluation import StageEvaluation
    from cambium.model.model import Model

PREDICTIONS = "predictions.csv"
ACCURACY_PLOT = "accuracy.png"
ONLINE_PLOT = "online.png"
MODEL = "model"
BOARD = "tensorboard"
CHECKPOINT = ".checkpoint"
PROGRESS = "progress.json"
COLUMNS = ("image", "label", "predicted", "confidence")
MODEL_NOTE = "benchmark run"
"""The note of every version that a run saves as its final model."""
UNKNOWN_IDENTITY = "unknown"
"""The identity of a checkpoint that cannot be read. It equals no experiment's."""
UNREADABLE = (CambiumError, OSError, ValueError, KeyError, TypeError)


class RunDir(ABC):
    """The folder of one experiment. Each kind of experiment says which files it keeps there.

    Args:
        path: The folder. It need not exist.
        identity: A hash of all that decides the results. Checking the files needs none.
    """

    outputs: ClassVar[tuple[str, ...]] = ()
    """What a finished run leaves. Another experiment replaces these only with `overwrite`."""
    plots: ClassVar[tuple[str, ...]] = ()
    """Files that count as a run's only while a run's `results.json` is beside them."""

    def __init__(self, path: Path, identity: str = "") -> None:
        self.path = path
        self.identity = identity

    @contextlib.contextmanager
    def claim(self, overwrite: bool = False) -> Iterator[bool]:
        """Keep other runs out, and yield whether there is a checkpoint to resume from."""
        with exclusively(self.lock_path()):
            self.require_own_files()
            if not overwrite:
                self.require_same_experiment()
            yield not overwrite and self.checkpoint_identity() == self.identity

    def require_own_files(self) -> None:
        """Refuse a folder in which a run would replace anything that no run wrote."""
        self.require_own_model()
        if foreign := self.foreign_files():
            raise CambiumError(
                f"{self.path} holds {some(foreign)}, which no run wrote and overwriting does not "
                f"replace. Choose another {flag('out')}, or move what is in the way."
            )

    def require_same_experiment(self) -> None:
        """Call `on_conflict` if the folder holds another experiment's results or checkpoint."""
        checkpoint = self.checkpoint_identity()
        if checkpoint == self.identity:
            return
        conflicts = [] if self.holds_own_results() else self._existing(*self.outputs)
        if checkpoint is not None:
            conflicts.append("the checkpoint")
        if conflicts:
            self.on_conflict(conflicts)

    def holds_own_results(self) -> bool:
        """Return whether `results.json` is this experiment's."""
        with contextlib.suppress(*UNREADABLE):
            return self.identity_of(read_json(self.path / RESULTS)["settings"]) == self.identity
        return False

    @abstractmethod
    def checkpoint_identity(self) -> str | None:
        """Return the identity of the work in progress, or None if there is none to lose."""

    @staticmethod
    def identity_of(settings: dict[str, Any]) -> str:
        """Return the identity of the experiment whose results have these settings."""
        return settings["identity"]

    def lock_path(self) -> Path:
        """Return the folder that holds the lock."""
        return self.path

    def require_own_model(self) -> None:  # noqa: B027
        """Refuse a folder in which someone has gone on with the run's model."""

    def foreign_files(self) -> list[str]:
        """Return the files that a run would replace, though no run wrote them."""
        if not self.outputs:
            return []
        with contextlib.suppress(*UNREADABLE):
            if "cambium" in read_json(self.path / RESULTS)["settings"]:
                return []
        return self._existing(RESULTS, *self.plots)

    def on_conflict(self, names: list[str]) -> None:
        """Deal with these files of another experiment, by default by refusing to run."""
        raise CambiumError(
            f"{self.path} holds {some(names)} of a run with other settings, data or code. "
            f"Choose another {flag('out')}, or replace them with {flag('overwrite', True)}."
        )

    def _existing(self, *names: str) -> list[str]:
        return [name for name in names if (self.path / name).exists()]


class BenchmarkProgress(BaseModel):
    """How far a benchmark run has come: the content of its checkpoint's `progress.json`."""

    identity: str
    stages: list[StageResult] = []
    written: bool = False
    """Whether the results and the model beside the checkpoint are this attempt's."""


class BenchmarkDir(RunDir):
    """The folder of a benchmark run: results, predictions, the model, and a checkpoint."""

    outputs = (RESULTS, PREDICTIONS, ACCURACY_PLOT, MODEL)
    plots = (ACCURACY_PLOT, ONLINE_PLOT)

    @property
    def checkpoint(self) -> Path:
        """The subfolder that exists only while the run is unfinished."""
        return self.path / CHECKPOINT

    @staticmethod
    def identity_of(settings: dict[str, Any]) -> str:
        """Return a hash that is equal on whichever machine, and wherever the data lies."""
        portable = {"machine": None, "data": settings["data"]["fingerprint"]}
        return fingerprints.of_json(settings | portable)

    @contextlib.contextmanager
    def running(self, overwrite: bool) -> Iterator[None]:
        """Claim the folder for all processes of a run, and remove the checkpoint on success."""
        from cambium.engine import distributed

        with contextlib.ExitStack() as held:

            def start() -> None:
                resume = held.enter_context(self.claim(overwrite))
                if not resume:
                    shutil.rmtree(self.checkpoint, ignore_errors=True)
                    self._write_progress([])

            distributed.on_main_process(start)
            yield
            distributed.all_gather(None)  # no other process reads the checkpoint any more
            distributed.on_main_process(lambda: shutil.rmtree(self.checkpoint))

    def checkpoint_identity(self) -> str | None:
        progress = self._read_progress()
        if progress and (progress.stages or progress.identity == self.identity):
            return progress.identity
        return None

    def require_own_files(self) -> None:
        for name in (MODEL, CHECKPOINT, f"{CHECKPOINT}/{MODEL}", BOARD):
            inside(self.path, name)
        versions.require_writable(self.path / MODEL)
        super().require_own_files()

    def require_own_model(self) -> None:
        """Refuse a folder whose model has any version that a run did not save."""
        model = self.path / MODEL
        for number in reversed(versions.versions(model)):
            if (note := versions.read_manifest(model, number).note) != MODEL_NOTE:
                raise CambiumError(
                    f"Version {number} of {model} ({note or 'no note'}) was not saved by a run, "
                    "and this run would replace it. Choose another folder, or move the model."
                )

    def foreign_files(self) -> list[str]:
        foreign = [
            f"{CHECKPOINT}/{entry.name}"
            for entry in sorted(self.checkpoint.glob("*"))
            if entry.name not in (PROGRESS, MODEL) and entry.suffix != PARTIAL
        ]
        foreign += super().foreign_files()
        predictions = self.path / PREDICTIONS
        if predictions.exists() and not _are_predictions(predictions):
            foreign.append(PREDICTIONS)
        return foreign

    def is_finished(self) -> bool:
        """Return whether the folder holds a finished run, of any experiment."""
        return (self.path / RESULTS).exists() and not self.checkpoint.exists()

    def earlier_result(self) -> Result | None:
        """Return this experiment's result, if the folder has one."""
        with contextlib.suppress(CambiumError, OSError):
            return Result.read(self.path / RESULTS) if self.holds_own_results() else None
        return None

    def result_without_baseline(self) -> Result | None:
        """Return this experiment's result, if its run was stopped after writing it."""
        progress = self._read_progress()
        return self.earlier_result() if progress and progress.written else None

    def stages_done(self) -> list[StageResult]:
        """Return the stages that the checkpoint's model has learnt, as its version's note says."""
        progress = self._read_progress()
        saved = versions.versions(self.checkpoint / MODEL)
        if not (progress and saved):
            return []
        note = versions.read_manifest(self.checkpoint / MODEL, saved[-1]).note
        return progress.stages[: int(note)] if note.isdecimal() else []

    def save_stage(self, model: Model, stages: list[StageResult]) -> None:
        """Save the stages and then the model, which is thus never ahead of them."""
        self._write_progress(stages)
        model.save(self.checkpoint / MODEL, note=str(len(stages)), overwrite=True)
        versions.prune(self.checkpoint / MODEL, 1)

    def finish(self, model: Model, result: Result, test: ImageSet, last: StageEvaluation) -> None:
        """Write the model, the predictions, and last `results.json`, which completes the run."""
        keep = versions.KEPT_VERSIONS if self.holds_own_results() else 1
        with versions.locked(self.path / MODEL):
            self.require_own_model()  # it may have been updated while the run went on
            model.save(self.path / MODEL, note=MODEL_NOTE, overwrite=True)
            versions.prune(self.path / MODEL, keep)
        write_atomically(self.path / PREDICTIONS, _predictions_csv(test, last))
        self.write_result(result)
        self._write_progress([], written=True)

    def write_result(self, result: Result) -> None:
        write_atomically(self.path / RESULTS, result.to_json().encode())

    def _read_progress(self) -> BenchmarkProgress | None:
        with contextlib.suppress(*UNREADABLE):
            return BenchmarkProgress.model_validate(read_json(self.checkpoint / PROGRESS))
        return None

    def _write_progress(self, stages: list[StageResult], written: bool = False) -> None:
        progress = BenchmarkProgress(identity=self.identity, stages=stages, written=written)
        write_atomically(self.checkpoint / PROGRESS, json.dumps(progress.model_dump()).encode())


def _are_predictions(file: Path) -> bool:
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        return lines.readline(100).strip() == ",".join(COLUMNS)


def _predictions_csv(test: ImageSet, last: StageEvaluation) -> bytes:
    columns = (test.sources, test.labels.tolist(), last.predicted.tolist(), last.confidences)
    rows = [
        (source.name, test.classes[label], test.classes[best], f"{confidence:.4f}")
        for source, label, best, confidence in zip(*columns, strict=True)
    ]
    return as_csv([COLUMNS, *rows]).encode(errors="backslashreplace")
