"""A sweep's runs as job arrays on Slurm, through submitit."""

import logging
import subprocess
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cambium.errors import CambiumError, needs_extra
from cambium.experiments.sweeps.jobs import Outcome, run_job
from cambium.experiments.sweeps.plan import Job

with needs_extra("Running on Slurm", "slurm"):
    import submitit

log = logging.getLogger(__name__)

USUAL = {"job_name": "cambium", "time": 240, "cpus_per_task": 4}
ARRAY_SIZE = 1000  # Slurm's usual limit
MOST_TIMEOUTS = 20  # a run resumes after each
FIRST_POLL, LONGEST_POLL = 1.0, 30.0  # seconds


class ResumableJob(submitit.helpers.Checkpointable):
    """A job that is queued again when pre-empted or out of time. Its folder has its state."""

    def __call__(self, job: Job) -> Outcome:
        return run_job(job)


def run_on_slurm(
    jobs: Sequence[Job], resources: Mapping[str, Any], logs: Path
) -> Iterator[Outcome]:
    """Submit the jobs, and yield their outcomes as they end."""
    submitted: list[Any] = []
    try:
        # Results come back as pickles named by job numbers, so no earlier file may lie there.
        executor = submitit.SlurmExecutor(
            logs / uuid.uuid4().hex[:12], max_num_timeout=MOST_TIMEOUTS
        )
        executor.update_parameters(**USUAL | dict(resources))
        task = ResumableJob()  # type: ignore[no-untyped-call]
        for start in range(0, len(jobs), ARRAY_SIZE):
            submitted += executor.map_array(task, jobs[start : start + ARRAY_SIZE])
    except (RuntimeError, ValueError, TypeError) as error:
        raise CambiumError(f"The runs could not be submitted to Slurm: {error}") from error
    arrays = ",".join(dict.fromkeys(each.job_id.partition("_")[0] for each in submitted))
    log.warning("Submitted as %s. The jobs go on if this command is stopped.", arrays)
    waiting = dict(zip(submitted, jobs, strict=True))
    pause = FIRST_POLL
    absences = 0
    while waiting:
        time.sleep(pause)
        pause = min(LONGEST_POLL, 1.1 * pause)
        # Twice, since a result may take a moment to show on a shared disk.
        absences = 0 if _is_queued(arrays) else absences + 1
        for each in [e for e in waiting if absences > 1 or e.paths.result_pickle.exists()]:
            yield _outcome(each, waiting.pop(each))


def _is_queued(arrays: str) -> bool:
    """Ask squeue, since submitit's sacct needs a database that not every cluster has."""
    asked = subprocess.run(
        ["squeue", "--noheader", "--jobs", arrays], capture_output=True, text=True
    )
    return bool(asked.stdout.strip()) if not asked.returncode else "Invalid job" not in asked.stderr


def _outcome(submitted: Any, job: Job) -> Outcome:
    if submitted.paths.result_pickle.exists():
        state, outcome = submitit.core.utils.pickle_load(submitted.paths.result_pickle)
        if state == "success":
            return outcome
    cause = f"Slurm's job {submitted.job_id} ended early. See {submitted.paths.stderr}."
    return Outcome(job.folder, "failed", error=cause)
