"""The processes of a run on several devices."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from cambium.engine import distributed
from cambium.engine.hardware import Hardware, listed_devices
from cambium.errors import CambiumError
from cambium.workers import workers


@contextmanager
def on_devices(device: str, job: Callable[[], object]) -> Iterator[None]:
    """Join the processes that torchrun has started, or start `job` for each further device."""
    devices = listed_devices(device)
    with ExitStack() as stack:
        if distributed.group.size == 1 and distributed.under_torchrun():
            stack.enter_context(distributed.process_group())
        elif distributed.group.size == 1 and len(devices) > 1:
            for name in devices:
                Hardware.choose(name)
            address = (Path(stack.enter_context(tempfile.TemporaryDirectory())) / "group").as_uri()
            threads = max(1, torch.get_num_threads() // len(devices))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
            others = [stack.enter_context(workers(1, threads)) for _ in devices[1:]]
            # One that cannot even load the job would leave the rest waiting for it.
            for loaded in [other.submit(callable, job) for other in others]:
                if error := loaded.exception():
                    raise CambiumError(f"The run cannot be sent to another process: {error}")
            for rank, other in enumerate(others, 1):
                other.submit(_run_as_rank, job, address, rank, len(devices))
            stack.enter_context(distributed.process_group(address, 0, len(devices)))
        yield


def _run_as_rank(job: Callable[[], object], address: str, rank: int, size: int) -> None:
    """Run the job in a further process, as one member of the group."""
    with distributed.process_group(address, rank, size):
        try:
            job()
        except Exception as error:  # ending the process is what releases the others
            print(f"Process {rank} of the run failed: {error!r}", file=sys.stderr, flush=True)
            os._exit(1)
