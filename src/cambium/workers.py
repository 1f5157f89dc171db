"""Worker processes. Unlike multiprocessing's, they do not rerun the user's script."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def workers(count: int, threads: int) -> Iterator[Any]:
    """Yield an executor whose processes end with the block, or on POSIX with this process."""
    from loky import ProcessPoolExecutor

    environment = {"OMP_NUM_THREADS": str(threads)}
    executor = ProcessPoolExecutor(
        count, initializer=_exit_with_parent, initargs=(os.getpid(),), env=environment
    )
    try:
        with _ignoring_ctrl_c():
            executor.submit(int)  # starts them all
        yield executor
    finally:
        executor.shutdown(kill_workers=True)


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Ignore Ctrl-C. Processes that start meanwhile inherit that, and so print no traceback."""
    handler = None
    with suppress(ValueError):  # only the main thread may
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        if handler is not None:
            signal.signal(signal.SIGINT, handler)


def _exit_with_parent(parent: int) -> None:
    """Make this worker end when its parent does."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":  # elsewhere an orphan keeps its parent's number
        threading.Thread(target=watch, daemon=True).start()
