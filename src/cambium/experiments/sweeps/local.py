"""A sweep's runs on this machine, each worker taking the next when it is free."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from cambium.experiments.sweeps.kinds import KINDS
from cambium.experiments.sweeps.plan import Job
from cambium.experiments.sweeps.work import Outcome, work
from cambium.workers import workers


def run(jobs: Sequence[Job], at_a_time: int, devices: Sequence[str]) -> Iterator[Outcome]:
    """The workers share the cores, and take the devices in turn."""
    waiting, count = deque(jobs), min(len(jobs), max(at_a_time, len(devices)))
    running: dict[Future[Outcome], tuple[Job, Any, str | None]] = {}
    with ExitStack() as stack:

        def start(executor: Any, device: str | None) -> None:
            job, threads = waiting.popleft(), max(1, torch.get_num_threads() // count)
            executor = executor or stack.enter_context(workers(1, threads))
            if device:
                job = replace(job, values=job.values | KINDS[job.kind].placed(device))
            running[executor.submit(_quietly, job)] = job, executor, device

        for slot in range(count):
            start(None, devices[slot % len(devices)] if devices else None)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, executor, device = running.pop(future)
                if error := future.exception():
                    cause = " ".join(str(error).split()) or repr(error)
                    outcome = Outcome(job.folder, "failed", error=f"Its process ended. {cause}")
                else:
                    outcome = future.result()
                if outcome.error:  # a fault may have left the process or its GPU unusable
                    executor.shutdown(kill_workers=True)
                if waiting:
                    start(None if outcome.error else executor, device)
                yield outcome


def _quietly(job: Job) -> Outcome:
    logging.getLogger("cambium").handlers = [logging.NullHandler()]
    return work(job)
