"""From options to finished folders: set up each repeat, estimate it, and train what is missing."""

import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import numpy as np

from cambium import progress
from cambium.errors import counted
from cambium.experiments.ultrametric import outputs
from cambium.experiments.ultrametric.folder import UNTESTED, Folder
from cambium.experiments.ultrametric.options import Options
from cambium.experiments.ultrametric.protocol import ORIGINAL, Replica
from cambium.experiments.ultrametric.setup import Setup, continued
from cambium.store.files import exclusively

CHECKPOINT_SECONDS = 30
PROBE_SECONDS, PROBED_STEPS = 0.3, 200_000  # a shorter run gets a shorter trial


def run(options: Options) -> list[Path]:
    """The folder of each repeat."""
    repeats: list[tuple[Options, Folder | None]]
    if options.use_orig:
        repeats = [continued(options)]
    else:
        seeds = range(options.seed, options.seed + options.repeats)
        repeats = [(options.model_copy(update={"seed": seed}), None) for seed in seeds]
    folders = []
    for number, (own, earlier) in enumerate(repeats):
        setup = Setup(own, earlier)
        if options.dry_run:
            _Repeat(setup).announce(len(repeats))
            return []
        with exclusively(setup.folder.path):
            repeat = _Repeat(setup)
            if options.progress:
                repeat.announce(len(repeats) - number)
            repeat.finish()
        folders.append(setup.folder.path)
    return folders


class _Repeat:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.protocol, tests = setup, setup.protocol, setup.protocol.tests
        shape = (tests + 1, len(setup.examples.test))
        blocks = [ORIGINAL, *setup.options.block_sizes]
        self.checkpoint = setup.folder.tensors("checkpoint")
        if self.checkpoint:  # what an interrupted command had begun is finished first
            blocks = sorted({*blocks, *self.checkpoint["live"][:, 0].tolist()})
        self.predictions = {block: setup.folder.predictions(block, shape) for block in blocks}
        self.missing = [
            replica
            for strides in range(tests, 0, -1)
            for replica in (Replica(block, strides) for block in blocks)
            if self.predictions[replica.block][strides, 0] == UNTESTED
            and (self.protocol.changes(replica) or replica == (ORIGINAL, tests))
        ]

    def announce(self, repeats: int) -> None:
        options, steps = self.setup.options, self.protocol.steps(self.missing)
        if not steps:
            progress.console.print(f"Seed {options.seed} is finished already.")
            return
        line = f"Seed {options.seed}: {counted(len(self.missing), 'replica')}, {steps:,} steps"
        seconds = steps * self._seconds_a_step(PROBE_SECONDS if steps > PROBED_STEPS else 0.02)
        line += f", about {timedelta(seconds=round(seconds))}"
        more = f"; {timedelta(seconds=round(repeats * seconds))} with the other repeats"
        progress.console.print(line + more * (repeats > 1) + ".", soft_wrap=True)

    def _seconds_a_step(self, patience: float) -> float:
        """From a moment of the real work, after its first step."""
        trial, steps = self.setup.training.train(self.missing), 0
        next(trial)
        start = time.perf_counter()
        for report in trial:
            steps += report.steps
            if steps and time.perf_counter() - start > patience:
                break
        return (time.perf_counter() - start) / max(1, steps)

    def finish(self) -> None:
        setup, tables = self.setup, self.predictions
        if not setup.folder.is_ours:
            setup.folder.start(
                setup.facts, self.protocol.labels, setup.examples, setup.training.initial
            )
        if tables[ORIGINAL][0, 0] == UNTESTED:
            tables[ORIGINAL][0] = setup.training.untrained()
        with progress.bar(
            "Training", self.protocol.steps(self.missing), setup.options.progress
        ) as advance:
            self._train(advance)
        for block in [ORIGINAL, *setup.options.block_sizes]:
            for strides in range(self.protocol.tests + 1):
                if not self.protocol.changes(Replica(block, strides)):
                    tables[block][strides] = tables[ORIGINAL][strides]
        setup.folder.save_progress(tables, {})
        for block in [ORIGINAL, *setup.options.block_sizes]:
            outputs.write(setup.folder.path, self.protocol, setup.examples, block, tables[block])

    def _train(self, advance: Callable[[int], None]) -> None:
        setup, saved = self.setup, time.monotonic()
        for report in setup.training.train(self.missing, self.checkpoint):
            advance(report.steps)
            for (block, strides), predicted in report.tested.items():
                self.predictions[block][strides] = predicted
                if setup.options.verbose:
                    share = np.mean(predicted == setup.examples.test.labels)
                    where = f"Blocks of {block}" if block else "Original"
                    progress.console.print(
                        f"{where}, {strides * self.protocol.stride}: {share:.2%}"
                    )
            if report.checkpoint is not None and time.monotonic() - saved > CHECKPOINT_SECONDS:
                setup.folder.save_progress(self.predictions, report.checkpoint)
                saved = time.monotonic()
