"""One run of a sweep, in whichever process it is sent to."""

import json
import logging
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import cambium
from cambium.errors import CambiumError
from cambium.experiments.run_folder import RESULTS
from cambium.experiments.sweeps.kinds import KINDS
from cambium.experiments.sweeps.plan import Job
from cambium.store import fingerprints
from cambium.store.documents import read_json
from cambium.store.files import exclusively, inside, write_atomically

STATE, LOG, SUPERSEDED = ".sweep.json", "log.txt", ".superseded"


@dataclass(frozen=True)
class Outcome:
    folder: Path
    state: Literal["finished", "skipped", "failed"]
    scores: dict[str, float | None] = field(default_factory=dict)
    error: str | None = None


def skipped(job: Job) -> Outcome | None:
    """If the job has finished with the settings, data and source that it has now."""
    identity, scores = _state(job.folder)
    with suppress(CambiumError, OSError):  # the run itself will name the fault
        if scores is not None and identity == _identity(job):
            return Outcome(job.folder, "skipped", scores)
    return None


def work(job: Job) -> Outcome:
    folder = job.folder
    try:
        inside(job.out, folder.relative_to(job.out))
        with exclusively(inside(folder.parent, f".locks/{folder.name}")):
            identity = _identity(job)
            KINDS[job.kind].require_replaceable(folder)
            if folder.exists() and _state(folder)[0] != identity:
                _set_aside(folder)
            write_atomically(folder / STATE, json.dumps([identity, None]).encode())
            with _logging_to(inside(folder, LOG)):
                scores = KINDS[job.kind].execute(job.values | {"progress": False}, folder)
            write_atomically(folder / STATE, json.dumps([identity, scores]).encode())
        return Outcome(folder, "finished", scores)
    except (CambiumError, OSError) as error:
        return Outcome(folder, "failed", error=str(error))
    except Exception as error:  # a user's method may raise anything
        where = f" See {folder / LOG}." if (folder / LOG).exists() else ""
        return Outcome(folder, "failed", error=f"{error!r}.{where}")


def _identity(job: Job) -> str:
    return fingerprints.of_json([cambium.__version__, KINDS[job.kind].facts(job.values)])


def _state(folder: Path) -> tuple[str | None, dict[str, float | None] | None]:
    """The identity of the run in the folder, and its scores once it has finished."""
    with suppress(CambiumError, OSError, ValueError, TypeError):
        identity, scores = read_json(folder / STATE)
        lost = scores and not (folder / RESULTS).exists()
        return identity, None if lost else scores
    return None, None


def _set_aside(folder: Path) -> None:
    """An outdated result is kept, where no report finds it."""
    inside(folder.parent, SUPERSEDED).mkdir(exist_ok=True)
    folder.rename(folder.parent / SUPERSEDED / f"{folder.name}-{time.time_ns()}")


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    handler, logger = (
        logging.FileHandler(path, encoding="utf-8", delay=True),
        logging.getLogger("cambium"),
    )
    logger.addHandler(handler)
    try:
        yield
    except Exception:
        logger.error("%s", traceback.format_exc())
        raise
    finally:
        logger.removeHandler(handler)
        handler.close()
