"""Running a sweep's jobs: one in its folder, and many on this machine's worker processes."""

import json
import logging
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

import cambium
from cambium.errors import CambiumError
from cambium.experiments import machine
from cambium.experiments.results import RESULTS
from cambium.experiments.run_dir import UNKNOWN_IDENTITY, UNREADABLE, RunDir
from cambium.experiments.sweeps.kinds import KINDS, Scores
from cambium.experiments.sweeps.plan import Job
from cambium.store import fingerprints
from cambium.store.documents import read_json
from cambium.store.files import inside, write_atomically
from cambium.workers import workers

STATE = ".sweep.json"
LOG = "log.txt"
SUPERSEDED = ".superseded"
# Libraries, weights and images stay in a worker's memory after its run. So that they do not count
# towards the next run's peak, it goes on only with runs that agree in these options.
LOADED = ("config", "method", "backbone", "weights", "image_size", "precision", "data", "test_data")


@dataclass(frozen=True)
class Outcome:
    """How one job ended, with its scores or its error."""

    folder: Path
    state: Literal["finished", "skipped", "failed"]
    scores: Scores = field(default_factory=dict)
    error: str | None = None


class JobDir(RunDir):
    """The folder of one job. It wraps the run's own, and sets outdated results aside."""

    def __init__(self, job: Job) -> None:
        facts = KINDS[job.kind].facts(job.values)
        super().__init__(job.folder, fingerprints.of_json([cambium.__version__, facts]))
        self.kind = KINDS[job.kind]

    def checkpoint_identity(self) -> str | None:
        return _read_state(self.path)[0] if self.path.exists() else None

    def lock_path(self) -> Path:
        """Keep the lock outside the folder, which may be moved and which the run locks itself."""
        return inside(self.path.parent, f".locks/{self.path.name}")

    def require_own_model(self) -> None:
        self.kind.require_own_model(self.path)

    def on_conflict(self, names: list[str]) -> None:
        """Keep the outdated result, where no report finds it."""
        superseded = inside(self.path.parent, SUPERSEDED)
        superseded.mkdir(exist_ok=True)
        self.path.rename(superseded / f"{self.path.name}-{time.time_ns()}")

    def write_state(self, scores: Scores | None) -> None:
        write_atomically(self.path / STATE, json.dumps([self.identity, scores]).encode())


def earlier_outcome(job: Job) -> Outcome | None:
    """Return the outcome of a job that has finished with its present settings, data and source."""
    identity, scores = _read_state(job.folder)
    with suppress(CambiumError, OSError):  # the run itself will name the fault
        if scores is not None and identity == JobDir(job).identity:
            return Outcome(job.folder, "skipped", scores)
    return None


def run_job(job: Job) -> Outcome:
    """Run or resume one job in this process. A failure is returned, not raised."""
    folder = job.folder
    try:
        inside(job.out, folder.relative_to(job.out))
        directory = JobDir(job)
        with directory.claim():
            directory.write_state(None)
            with _logging_to(inside(folder, LOG)):
                scores = directory.kind.execute(job.values | {"progress": False}, folder)
            directory.write_state(scores)
        return Outcome(folder, "finished", scores)
    except (CambiumError, OSError) as error:
        return Outcome(folder, "failed", error=str(error))
    except Exception as error:  # a user's method may raise anything
        where = f" See {folder / LOG}." if (folder / LOG).exists() else ""
        return Outcome(folder, "failed", error=f"{error!r}.{where}")


def _read_state(folder: Path) -> tuple[str, Scores | None]:
    """Return the identity of the job in the folder, and its scores once it has finished."""
    with suppress(*UNREADABLE):
        identity, scores = read_json(folder / STATE)
        lost = scores and not (folder / RESULTS).exists()
        return str(identity), None if lost else scores
    return UNKNOWN_IDENTITY, None


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    logger = logging.getLogger("cambium")
    logger.addHandler(handler)
    try:
        yield
    except Exception:
        logger.error("%s", traceback.format_exc())
        raise
    finally:
        logger.removeHandler(handler)
        handler.close()


def run_locally(jobs: Sequence[Job], at_a_time: int, devices: Sequence[str]) -> Iterator[Outcome]:
    """Run jobs on workers that share the cores and take the devices in turn."""
    waiting = deque(jobs)
    count = min(len(jobs), max(at_a_time, len(devices)))
    running: dict[Future[tuple[Outcome, bool]], tuple[Job, Any, str | None]] = {}
    with ExitStack() as stack:

        def start(executor: Any, device: str | None) -> None:
            job = waiting.popleft()
            threads = max(1, torch.get_num_threads() // count)
            executor = executor or stack.enter_context(workers(1, threads))
            if device:
                job = replace(job, values=job.values | KINDS[job.kind].placed(device))
            running[executor.submit(_run_in_worker, job)] = job, executor, device

        for slot in range(count):
            start(None, devices[slot % len(devices)] if devices else None)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, executor, device = running.pop(future)
                reusable = False
                if error := future.exception():
                    cause = " ".join(str(error).split()) or repr(error)
                    outcome = Outcome(job.folder, "failed", error=f"Its process ended. {cause}")
                else:
                    outcome, reusable = future.result()
                reusable = reusable and bool(waiting) and _load_the_same(job, waiting[0])
                if not reusable:
                    executor.shutdown(kill_workers=True)
                if waiting:
                    start(executor if reusable else None, device)
                yield outcome


def _load_the_same(first: Job, second: Job) -> bool:
    return all(first.values.get(name) == second.values.get(name) for name in LOADED)


def _run_in_worker(job: Job) -> tuple[Outcome, bool]:
    """Return the outcome, and whether this process may take another job.

    A fault may have left it or its GPU unusable, and the next run must not inherit its peak memory.
    """
    logging.getLogger("cambium").handlers = [logging.NullHandler()]
    outcome = run_job(job)
    return outcome, not outcome.error and machine.reset_peak_memory()
