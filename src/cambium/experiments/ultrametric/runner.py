"""The runner of the ultrametric benchmark: set up each repeat, and train what it lacks."""

import hashlib
import logging
import os
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from cambium import progress
from cambium.data.label_sequences import read_label_sequence
from cambium.data.read_options import flag
from cambium.engine import randomness
from cambium.errors import CambiumError, counted, some
from cambium.experiments import benchmark_data
from cambium.experiments.ultrametric import examples, files
from cambium.experiments.ultrametric.files import UNTESTED, UltrametricDir
from cambium.experiments.ultrametric.options import UltrametricOptions
from cambium.experiments.ultrametric.plots import UltrametricReport, plot_runs
from cambium.experiments.ultrametric.streams import (
    ORIGINAL,
    Replica,
    ShuffleProtocol,
    generate_labels,
)
from cambium.experiments.ultrametric.training import ReplicaTrainer, StackedTrainer
from cambium.methods.base import registry
from cambium.store import fingerprints

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 30
PROBE_SECONDS = 0.3
PROBED_STEPS = 200_000  # a shorter run gets a shorter trial
PLACES = ("dataset", "labels", "method")  # they may move; their content is what counts
AUTHORS_KEYS = {
    "temperature": "Temperature", "data_tree_depth": "Tree Depth", "data_flips_rate": "Flips ratio",
    "seqlength": "Sequence Length", "batch_sz": "Minibatches Size", "nbrtest": "Number of tests",
    "memory_sz": "Replay Memory Size", "lr": "Learning rate", "loss_fn": "Loss function",
    "optimizer": "Optimizer", "dataset": "Dataset", "nnarchi": "NN architecture",
}  # fmt: skip


def ultrametric(**options: Any) -> UltrametricReport | None:
    """Run the ultrametric benchmark, and plot it with the same learner's other streams in `out`.

    Args:
        **options: The fields of `UltrametricOptions`, which are the flags of `cambium ultrametric`.

    Returns:
        The forgetting profile of each stream and the folder of the plots; None for a dry run.

    Example:
        ```python
        report = cambium.ultrametric(dataset="artificial", seqlength=3000, nbrtest=10, blocksz=[50])
        print(report.profiles[0].scores["gap"], report.folder)
        ```
    """
    if isinstance(options.get("dataset"), os.PathLike):
        options["dataset"] = os.fspath(options["dataset"])
    chosen = UltrametricOptions.parse(options, "The ultrametric benchmark")
    if not (folders := train_repeats(chosen)):
        return None
    below_out = folders[0].resolve().is_relative_to(chosen.out.resolve())
    root = chosen.out if below_out else folders[0].resolve().parent.parent
    return plot_runs(root, chosen, files.read_run(folders[0]).family)[0]


def train_repeats(options: UltrametricOptions) -> list[Path]:
    """Run each repeat that is not finished, and return their folders."""
    repeats: list[tuple[UltrametricOptions, UltrametricDir | None]]
    if options.use_orig:
        repeats = [_earlier_run(options)]
    else:
        seeds = range(options.seed, options.seed + options.repeats)
        repeats = [(options.model_copy(update={"seed": seed}), None) for seed in seeds]
    folders = []
    for number, (repeat_options, earlier) in enumerate(repeats):
        repeat = Repeat(repeat_options, earlier)
        if options.dry_run:
            _Training(repeat).announce(len(repeats))
            return []
        with repeat.folder.claim():
            training = _Training(repeat)
            if options.progress:
                training.announce(len(repeats) - number)
            training.finish()
        folders.append(repeat.folder.path)
    return folders


class Repeat:
    """One seed's data, stream, trainer and folder: made anew, or taken up from an earlier run."""

    def __init__(self, options: UltrametricOptions, earlier: UltrametricDir | None = None) -> None:
        ours = earlier if earlier and earlier.is_started else None
        self.examples = _examples(options, ours)
        if options.walks and options.T_adaptive:
            adapted = self.examples.tree.lowest_temperature(options.seqlength)
            options = options.model_copy(update={"temperature": adapted})
        labels = self._labels(options, earlier)
        if options.labels:
            options = options.model_copy(update={"seqlength": len(labels)})
        self.options = options
        self.protocol = ShuffleProtocol(options, labels, self.examples.train.labels)
        self.facts = self._facts()
        path = (
            ours.path
            if ours
            else files.folder_for(options, self.examples, self.facts["titles"][0], self._mark())
        )
        self.folder = UltrametricDir(path, UltrametricDir.identity_of(self.facts))
        self.folder.require_same_experiment()  # a dry run, which claims nothing, loads its weights
        self.training = self._training()

    def _labels(self, options: UltrametricOptions, earlier: UltrametricDir | None) -> np.ndarray:
        tree = self.examples.tree
        if earlier:
            return files.read_labels(earlier.path, tree.leaves)
        if options.labels is None:
            return generate_labels(options, tree, randomness.generator(options.seed, "labels"))
        labels = read_label_sequence(options.labels, self.examples.train.classes[: tree.leaves])
        wanted = options.seqlength if "seqlength" in options.model_fields_set else options.nbrtest
        if len(labels) < wanted:
            raise CambiumError(
                f"{options.labels} has {len(labels)} labels, too few for seqlength or nbrtest."
            )
        return labels[:wanted] if "seqlength" in options.model_fields_set else labels

    def _facts(self) -> dict[str, Any]:
        """Return the content of `run.json`."""
        options = self.options
        data_set = self.examples
        method = registry.resolve(options.method) if options.method else None
        data = benchmark_data.fingerprint(data_set.train, data_set.test)
        net = options.backbone or options.nnarchi + "x".join(map(str, options.hidden_sizes))
        learner = method.name if method else "EWC" if options.ewc else "1toM"
        return {
            "options": options.defining(),
            "sequence": options.sequence,
            "leaves": data_set.tree.leaves,
            "classes": data_set.train.classes,
            "data": data,
            "titles": [learner, f"{data_set.name}_{len(data_set.train.classes)}", net],
            # In the place of these options, for telling which runs belong together.
            "same": {
                "dataset": data_set.name if data_set.drawn else data,
                "method": method and [method.name, registry.source_fingerprint(method)],
            },
        }

    def _mark(self) -> str:
        """Return the digits that end the folder's name: a hash of the labels and the settings."""
        defining = {k: v for k, v in self.facts["options"].items() if k not in PLACES}
        stream = hashlib.sha256(self.protocol.labels.astype("<i2").tobytes()).hexdigest()
        mark = fingerprints.of_json([defining, self.facts["data"], self.facts["same"], stream])
        return str(int(mark[:15], 16))

    def _training(self) -> ReplicaTrainer:
        if not self.options.method:
            return StackedTrainer(self.protocol, self.examples, self.folder.tensors("initial"))
        from cambium.experiments.ultrametric.profiling import MethodTrainer

        return MethodTrainer(self.protocol, self.examples)


def _examples(options: UltrametricOptions, folder: UltrametricDir | None) -> examples.Examples:
    if folder is None or not folder.examples.exists():
        return examples.load_examples(options)
    with folder.reading():
        return examples.load_examples(options, folder.examples)


def _earlier_run(options: UltrametricOptions) -> tuple[UltrametricOptions, UltrametricDir]:
    """Return the options and folder of the run that `use_orig` names. Given ones must agree."""
    places = (options.out / options.use_orig, Path(options.use_orig))
    path = next((place for place in places if place.is_dir()), None)
    if path is None:
        raise CambiumError(f"There is no run at {places[0]}.")
    if options.repeats > 1:
        raise CambiumError("use_orig names one run. For all repeats, give their command again.")
    folder = UltrametricDir(path)
    given = options.model_dump(include=options.model_fields_set)
    if folder.is_started:
        stored = files.read_facts(path)["options"]
        free = set(PLACES)
        if ".py" in str(stored.get("method")) and not options.method:
            raise CambiumError(
                f"The run names a file of code, so give it: {flag('method', stored['method'])}"
            )
        if stored.get("T_adaptive"):
            free.add("temperature")
    else:
        stored = _authors_options(files.read_run(path))
        free = {"dataset"}
        log.warning(
            "%s holds neither its data nor its first weights. Its labels are reused, and the "
            "original is run again beside it, so that the shuffles can be compared with that.",
            path,
        )
    merged = UltrametricOptions.parse(stored | given, "The run")
    theirs = UltrametricOptions.parse(given | stored, "The run").defining()
    ours = merged.defining()
    if differing := [
        f"{k} ({theirs[k]})" for k in theirs if k not in free and theirs[k] != ours.get(k)
    ]:
        raise CambiumError(f"The run in {path} has another {some(differing)}.")
    return merged, folder


def _authors_options(run: files.StoredRun) -> dict[str, Any]:
    options = {
        name: run.parameters[key] for name, key in AUTHORS_KEYS.items() if key in run.parameters
    }
    return options | {"seqtype": run.kind}


class _Training:
    """The replicas that a repeat's folder still lacks, and their training."""

    def __init__(self, repeat: Repeat) -> None:
        self.repeat = repeat
        self.protocol = repeat.protocol
        tests = repeat.protocol.tests
        shape = (tests + 1, len(repeat.examples.test))
        blocks = [ORIGINAL, *repeat.options.block_sizes]
        self.checkpoint = repeat.folder.tensors("checkpoint")
        if self.checkpoint:  # what an interrupted command had begun is finished first
            blocks = sorted({*blocks, *self.checkpoint["live"][:, 0].tolist()})
        self.predictions = {block: repeat.folder.predictions(block, shape) for block in blocks}
        self.missing = [
            replica
            for strides in range(tests, 0, -1)
            for replica in (Replica(block, strides) for block in blocks)
            if self.predictions[replica.block][strides, 0] == UNTESTED
            and (self.protocol.changes(replica) or replica == (ORIGINAL, tests))
        ]

    def announce(self, repeats: int) -> None:
        """Print the steps that are left, and an estimate of their time."""
        options = self.repeat.options
        steps = self.protocol.steps(self.missing)
        if not steps:
            progress.console.print(f"Seed {options.seed} is finished already.")
            return
        line = f"Seed {options.seed}: {counted(len(self.missing), 'replica')}, {steps:,} steps"
        seconds = steps * self._seconds_a_step(PROBE_SECONDS if steps > PROBED_STEPS else 0.02)
        line += f", about {timedelta(seconds=round(seconds))}"
        if repeats > 1:
            line += f"; {timedelta(seconds=round(repeats * seconds))} with the other repeats"
        progress.console.print(f"{line}.", soft_wrap=True)

    def _seconds_a_step(self, patience: float) -> float:
        """Time a moment of the real work, after its first step."""
        trial = self.repeat.training.train(self.missing)
        steps = 0
        next(trial)
        start = time.perf_counter()
        for event in trial:
            steps += event.steps
            if steps and time.perf_counter() - start > patience:
                break
        return (time.perf_counter() - start) / max(1, steps)

    def finish(self) -> None:
        """Train the missing replicas, and write the authors' files."""
        repeat = self.repeat
        tables = self.predictions
        if not repeat.folder.is_started:
            repeat.folder.start(
                repeat.facts, self.protocol.labels, repeat.examples, repeat.training.initial
            )
        if tables[ORIGINAL][0, 0] == UNTESTED:
            tables[ORIGINAL][0] = repeat.training.untrained()
        with progress.bar(
            "Training", self.protocol.steps(self.missing), repeat.options.progress
        ) as advance:
            self._train(advance)
        for block in [ORIGINAL, *repeat.options.block_sizes]:
            for strides in range(self.protocol.tests + 1):
                if not self.protocol.changes(Replica(block, strides)):
                    tables[block][strides] = tables[ORIGINAL][strides]
        repeat.folder.save_progress(tables, {})
        for block in [ORIGINAL, *repeat.options.block_sizes]:
            files.write_outputs(
                repeat.folder.path, self.protocol, repeat.examples, block, tables[block]
            )

    def _train(self, advance: Callable[[int], None]) -> None:
        repeat = self.repeat
        saved = time.monotonic()
        for event in repeat.training.train(self.missing, self.checkpoint):
            advance(event.steps)
            for (block, strides), predicted in event.tested.items():
                self.predictions[block][strides] = predicted
                if repeat.options.verbose:
                    share = np.mean(predicted == repeat.examples.test.labels)
                    where = f"Blocks of {block}" if block else "Original"
                    progress.console.print(
                        f"{where}, {strides * self.protocol.stride}: {share:.2%}"
                    )
            if event.checkpoint is not None and time.monotonic() - saved > CHECKPOINT_SECONDS:
                repeat.folder.save_progress(self.predictions, event.checkpoint)
                saved = time.monotonic()
