"""Progress bars with time remaining, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console

LOG_SECONDS = 30  # between progress lines where standard error is not a terminal

console = Console(stderr=True, highlight=False, markup=False, emoji=False)


@contextmanager
def bar(description: str, total: int, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. Bars nest."""
    if not shown:
        yield lambda count: None
    elif console.is_terminal or console.is_jupyter:
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
        )
        with progress.Progress(
            *columns,
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=3600,
        ) as bars:
            task = bars.add_task(description, total=total)
            yield lambda count: bars.advance(task, count)
    else:
        yield _LogLines(description, total).advance


class _LogLines:
    def __init__(self, description: str, total: int) -> None:
        self.description, self.total, self.done = description, total, 0
        self.start = self.printed = time.monotonic()

    def advance(self, count: int) -> None:
        self.done += count
        now = time.monotonic()
        if now - self.printed >= LOG_SECONDS and 0 < self.done < self.total:
            self.printed = now
            left = timedelta(seconds=round((now - self.start) * (self.total / self.done - 1)))
            console.print(f"{self.description}: {self.done}/{self.total}, {left} left")
