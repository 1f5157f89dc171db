"""A sweep's runs on this machine, each worker taking the next when it is free."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from cambium.experiments import machine
from cambium.experiments.sweeps.kinds import KINDS
from cambium.experiments.sweeps.plan import Job
from cambium.experiments.sweeps.work import Outcome, work
from cambium.workers import workers

# Libraries, weights and images stay in a worker's memory after its run. So that they do not count
# towards the next run's peak, it goes on only with runs that agree in these options.
LOADED = ("config", "method", "backbone", "weights", "image_size", "precision", "data", "test_data")


def run(jobs: Sequence[Job], at_a_time: int, devices: Sequence[str]) -> Iterator[Outcome]:
    """The workers share the cores, and take the devices in turn."""
    waiting, count = deque(jobs), min(len(jobs), max(at_a_time, len(devices)))
    running: dict[Future[tuple[Outcome, bool]], tuple[Job, Any, str | None]] = {}
    with ExitStack() as stack:

        def start(executor: Any, device: str | None) -> None:
            job, threads = waiting.popleft(), max(1, torch.get_num_threads() // count)
            executor = executor or stack.enter_context(workers(1, threads))
            if device:
                job = replace(job, values=job.values | KINDS[job.kind].placed(device))
            running[executor.submit(_work_quietly, job)] = job, executor, device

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


def _work_quietly(job: Job) -> tuple[Outcome, bool]:
    """Returns the outcome, and whether this process may take another job.

    A fault may have left it or its GPU unusable, and the next run must not inherit its peak memory.
    """
    logging.getLogger("cambium").handlers = [logging.NullHandler()]
    outcome = work(job)
    return outcome, not outcome.error and machine.reset_peak_memory()
