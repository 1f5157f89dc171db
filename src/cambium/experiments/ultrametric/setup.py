"""One repeat's data, stream, learner and folder: made from the seed, or taken up from a run."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import numpy as np

from cambium.data.label_sequences import read_label_sequence
from cambium.engine import randomness
from cambium.errors import CambiumError, some
from cambium.experiments import benchmark_data
from cambium.experiments.ultrametric import examples, outputs, records, sequences
from cambium.experiments.ultrametric.folder import Folder
from cambium.experiments.ultrametric.options import Options
from cambium.experiments.ultrametric.protocol import Protocol
from cambium.experiments.ultrametric.training import StackedTraining, Training
from cambium.methods import registry
from cambium.store import fingerprints

log = logging.getLogger(__name__)

PLACES = ("dataset", "labels", "method")  # they may move; their content is what counts
AUTHORS_KEYS = {
    "temperature": "Temperature", "data_tree_depth": "Tree Depth", "data_flips_rate": "Flips ratio",
    "seqlength": "Sequence Length", "batch_sz": "Minibatches Size", "nbrtest": "Number of tests",
    "memory_sz": "Replay Memory Size", "lr": "Learning rate", "loss_fn": "Loss function",
    "optimizer": "Optimizer", "dataset": "Dataset", "nnarchi": "NN architecture",
}  # fmt: skip


class Setup:
    def __init__(self, options: Options, earlier: Folder | None = None) -> None:
        ours = earlier if earlier and earlier.is_ours else None
        self.examples = _examples(options, ours)
        if options.walks and options.T_adaptive:
            adapted = self.examples.tree.lowest_temperature(options.seqlength)
            options = options.model_copy(update={"temperature": adapted})
        labels = self._labels(options, earlier)
        if options.labels:
            options = options.model_copy(update={"seqlength": len(labels)})
        self.options, self.protocol = options, Protocol(options, labels, self.examples.train.labels)
        self.facts = self._facts()
        if ours and any(
            records.read_facts(ours.path).get(k) != self.facts[k] for k in ("data", "same")
        ):
            raise CambiumError(f"The data or the method has changed since the run in {ours.path}.")
        self.folder = ours or Folder(
            outputs.folder_for(options, self.examples, self.facts["titles"][0], self._mark())
        )
        self.training = self._training()

    def _labels(self, options: Options, earlier: Folder | None) -> np.ndarray:
        tree = self.examples.tree
        if earlier:
            return records.read_labels(earlier.path, tree.leaves)
        if options.labels is None:
            return sequences.generate(options, tree, randomness.generator(options.seed, "labels"))
        labels = read_label_sequence(options.labels, self.examples.train.classes[: tree.leaves])
        wanted = options.seqlength if "seqlength" in options.model_fields_set else options.nbrtest
        if len(labels) < wanted:
            raise CambiumError(
                f"{options.labels} has {len(labels)} labels, too few for --seqlength or --nbrtest."
            )
        return labels[:wanted] if "seqlength" in options.model_fields_set else labels

    def _facts(self) -> dict[str, Any]:
        options, found = self.options, self.examples
        method = registry.resolve(options.method) if options.method else None
        data = benchmark_data.fingerprint(found.train, found.test)
        net = options.backbone or options.nnarchi + "x".join(map(str, options.hidden_sizes))
        learner = method.name if method else "EWC" if options.ewc else "1toM"
        return {
            "options": options.defining(),
            "sequence": options.sequence,
            "leaves": found.tree.leaves,
            "classes": found.train.classes,
            "data": data,
            "titles": [learner, f"{found.name}_{len(found.train.classes)}", net],
            # In the place of these options, for telling which runs belong together.
            "same": {
                "dataset": found.name if found.drawn else data,
                "method": method and [method.name, registry.source_fingerprint(method)],
            },
        }

    def _mark(self) -> str:
        """Digits, as the authors' hash of the labels is. Ours covers the settings too."""
        defining = {k: v for k, v in self.facts["options"].items() if k not in PLACES}
        stream = hashlib.sha256(self.protocol.labels.astype("<i2").tobytes()).hexdigest()
        mark = fingerprints.of_json([defining, self.facts["data"], self.facts["same"], stream])
        return str(int(mark[:15], 16))

    def _training(self) -> Training:
        if not self.options.method:
            return StackedTraining(self.protocol, self.examples, self.folder.tensors("initial"))
        from cambium.experiments.ultrametric.profiling import MethodTraining

        return MethodTraining(self.protocol, self.examples)


def _examples(options: Options, folder: Folder | None) -> examples.Examples:
    if folder is None or not folder.examples.exists():
        return examples.load(options)
    with folder.reading():
        return examples.load(options, folder.examples)


def continued(options: Options) -> tuple[Options, Folder]:
    """The options of the run that `use_orig` names. Those that were given must agree."""
    places = (options.out / options.use_orig, Path(options.use_orig))
    path = next((place for place in places if place.is_dir()), None)
    if path is None:
        raise CambiumError(f"There is no run at {places[0]}.")
    if options.repeats > 1:
        raise CambiumError("--use_orig names one run. For all repeats, give their command again.")
    folder, given = Folder(path), options.model_dump(include=options.model_fields_set)
    if folder.is_ours:
        stored, free = records.read_facts(path)["options"], set(PLACES)
        if ".py" in str(stored.get("method")) and not options.method:
            raise CambiumError(
                f"The run names a file of code, so give it: --method {stored['method']}"
            )
        free |= {"temperature"} if stored.get("T_adaptive") else set()
    else:
        stored, free = _authors_options(records.read(path)), {"dataset"}
        log.warning(
            "%s holds neither its data nor its first weights. Its labels are reused, and the "
            "original is run again beside it, so that the shuffles can be compared with that.",
            path,
        )
    merged = Options.parse(stored | given, "The run")
    theirs = Options.parse(given | stored, "The run").defining()
    ours = merged.defining()
    if differing := [
        f"{k} ({theirs[k]})" for k in theirs if k not in free and theirs[k] != ours.get(k)
    ]:
        raise CambiumError(f"The run in {path} has another {some(differing)}.")
    return merged, folder


def _authors_options(run: records.Record) -> dict[str, Any]:
    found = {
        name: run.parameters[key] for name, key in AUTHORS_KEYS.items() if key in run.parameters
    }
    return found | {"seqtype": run.kind}
