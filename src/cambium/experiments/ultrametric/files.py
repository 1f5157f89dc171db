"""The files of an ultrametric run: written as the authors' program does, and read from either.

Reading a pickle runs none of its code.
"""

import io
import json
import logging
import pickle
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch

from cambium.engine.loss_output import Named
from cambium.errors import CambiumError
from cambium.experiments.run_dir import RunDir
from cambium.experiments.ultrametric.examples import Examples
from cambium.experiments.ultrametric.options import (
    LearnerOptions,
    StreamOptions,
    UltrametricOptions,
)
from cambium.experiments.ultrametric.streams import ORIGINAL, Replica, ShuffleProtocol
from cambium.store import fingerprints
from cambium.store.documents import read_array, read_bytes, read_json
from cambium.store.files import inside, is_hidden, write_atomically
from cambium.store.pickles import load_plain

log = logging.getLogger(__name__)

PARAMETERS = "parameters.json"
LABELS = "train_labels_orig.pickle"
ORIGINAL_ACCURACY = "var_original_accuracy.npy"
SHUFFLED_ACCURACY = "var_shuffle_accuracy.npy"
FORMAT = 1
RUN = "run.json"
OWN_LABELS = "labels.npy"
SEQUENCE = re.compile(r"ultrametric|uniform|(ladder|random)_blocks[12](_2freq)?|own")
SPLITS = re.compile(r"_splitlengths?(\d+(?:_\d+)?)")
SAME_IN_A_FAMILY = (
    *("Dataset", "Tree Depth", "Sequence Length", "Number of tests", "Replay Memory Size"),
    *("Learning rate", "Optimizer", "Minibatches Size", "Loss function", "Flips ratio"),
)
UNTESTED = -1


def folder_for(options: UltrametricOptions, examples: Examples, learner: str, mark: str) -> Path:
    """Return the repeat's folder: the one that ends in `mark`, whichever day it was made on."""
    splits = options.split_length
    ratio = int(options.data_flips_rate * options.data_seq_size)
    parts = {
        f"{options.sequence}_length{options.seqlength}_batches{options.batch_sz}": True,
        f"lr{options.lr:f}_optim{options.optimizer}": True,
        "nonlinRelu": options.nonlin == "relu",
        f"seqlen{options.data_seq_size}_ratio{ratio}": bool(examples.drawn),
        f"splitlengths{splits[0]}_{splits[-1]}": options.sequence.endswith("2freq"),
        f"splitlength{splits[0]}": options.sequence.endswith(("blocks1", "blocks2")),
        "noclassreshuffle": not options.shuffle_classes,
    }
    parent = options.out.joinpath(
        learner,
        f"{examples.name}_{len(examples.train.classes)}",
        options.nnarchi + "x".join(map(str, options.hidden_sizes)),
        "_".join(part for part, applies in parts.items() if applies),
    )
    start = f"T{temperature(options):.3f}_Memory{options.memory_sz}"
    folder = next(parent.glob(f"*_{mark}"), parent / f"{start}_{date.today():%y%m%d}_{mark}")
    return inside(options.out, folder.relative_to(options.out))


def temperature(options: UltrametricOptions) -> float:
    return options.temperature if options.walks else 0.0


def parameters(options: UltrametricOptions, examples: Examples, folder: Path) -> dict[str, Any]:
    """Return the content of the authors' `parameters.json`."""
    tree = examples.tree
    timescales = tree.transitions_from_0(options.temperature).tolist() if options.walks else []
    return {
        "Save root": str(folder.parent),
        "Temperature": temperature(options),
        "Tree Depth": tree.depth,
        "Tree Branching": tree.branching,
        "Flips ratio": options.data_flips_rate,
        "Sequence Length": options.seqlength,
        "Minibatches Size": options.batch_sz,
        "Number of tests": options.nbrtest,
        "Energy Step": 1,
        "Replay Memory Size": options.memory_sz,
        "Learning rate": options.lr,
        "Loss function": options.loss_fn,
        "Optimizer": options.optimizer,
        "Continual learner": "EWC" if options.ewc else "None",
        "Dataset": examples.name,
        "Random Seed": options.seed,
        "device_type": "GPU" if options.gpu else "CPU",
        "NN architecture": options.nnarchi,
        "Split total length": options.split_length[0],
        "Original command": str(sys.argv),
        "Timescales": [1 / tree.leaves] * tree.leaves
        if options.sequence == "uniform"
        else timescales,
    }


def write_outputs(
    folder: Path, protocol: ShuffleProtocol, examples: Examples, block: int, predictions: np.ndarray
) -> None:
    """Write the files of one block size. The accuracies go last, and mark it as complete."""
    original = block == ORIGINAL
    classes = len(examples.train.classes)
    short, long = ("orig", "original") if original else ("shfl", "shuffle")
    labels = protocol.labels.copy()
    times = protocol.stride * np.arange(protocol.tests + 1)
    labels[: times[-1]] = examples.train.labels[protocol.stream(Replica(block, protocol.tests))]
    strides = labels[: times[-1]].reshape(protocol.tests, -1)
    counts = [np.bincount(row, minlength=classes).astype(float) for row in predictions]
    files: dict[str, Any] = {
        f"train_labels_{short}.pickle": labels.tolist(),
        f"labels_heatmap_{short}.pickle": np.array(
            [np.bincount(row, minlength=examples.tree.leaves) for row in strides], float
        ),
        f"var_{long}_classes_prediction.npy": _objects(counts, times.tolist()),
    }
    if original:
        levels = [bits for name, bits in examples.drawn.items() if name.startswith("level")]
        files[PARAMETERS] = parameters(protocol.options, examples, folder)
        files["distribution_train.pickle"] = np.bincount(labels, minlength=classes).tolist()
        files["classes_templates.npy"] = _objects([list(2 * bits - 1) for bits in levels])[:, 0]
    if protocol.options.save_um_distances:
        tables = [_distances(row, examples) for row in predictions]
        shares = [_balanced(table[:, 2:].T == 0, examples).tolist() for table in tables]
        files["evaluation_original.npy" if original else "evaluation_shuffled.npy"] = _objects(
            shares, tables
        )
    accuracy = _balanced(predictions == examples.test.labels, examples)
    files[ORIGINAL_ACCURACY if original else SHUFFLED_ACCURACY] = np.column_stack([accuracy, times])
    for name, content in files.items():
        save_file((folder if original else inside(folder, f"shuffle_{block}")) / name, content)


def save_file(path: Path, content: Any) -> None:
    """Write an array, JSON or a pickle, as the suffix says."""
    file = io.BytesIO()
    if path.suffix == ".npy":
        np.save(file, content)
    elif path.suffix == ".json":
        file.write(json.dumps(content, indent=1).encode())
    else:
        pickle.dump(content, file, protocol=4)
    write_atomically(path, file.getvalue())


def _balanced(right: np.ndarray, examples: Examples) -> np.ndarray:
    """Return, for each row, the mean of the classes' accuracies in percent."""
    labels = examples.test.labels
    sizes = np.bincount(labels)
    hits = np.array([np.bincount(labels[row], minlength=len(sizes)) for row in right])
    return 100 * (hits[:, sizes > 0] / sizes[sizes > 0]).mean(1)


def _distances(predicted: np.ndarray, examples: Examples) -> np.ndarray:
    """Return each prediction, its label, and their nodes' distance at each level of the tree."""
    tree = examples.tree
    labels = examples.test.labels
    spare = np.arange(tree.leaves, len(examples.train.classes))  # outputs without a leaf
    nodes = np.hstack(
        [tree.ancestors, spare // tree.branching ** np.arange(tree.depth + 1)[:, None]]
    )
    return np.column_stack(
        [predicted, labels, np.abs(nodes[:, predicted] - nodes[:, labels]).T]
    ).astype(float)


def _objects(*columns: list[Any]) -> np.ndarray:
    """Return a ragged table, which NumPy no longer makes unasked."""
    return np.stack([np.fromiter(column, object, len(column)) for column in columns], 1)


@dataclass(frozen=True)
class StoredRun:
    """A finished repeat, as Cambium or the authors' program left it."""

    path: Path
    parameters: dict[str, Any]
    family: str
    """Equal for runs that differ only in their stream and seed."""
    kind: str
    stream: str
    """The kind with its temperature or block lengths. Repeats have the same."""
    leaves: int
    times: np.ndarray
    accuracy: dict[int, np.ndarray]
    """By block size; 0 is the original."""

    @cached_property
    def labels(self) -> np.ndarray:
        return read_labels(self.path, self.leaves)


def read_labels(folder: Path, leaves: int) -> np.ndarray:
    """Return a run's sequence of labels."""
    path = folder / OWN_LABELS if (folder / OWN_LABELS).exists() else folder / LABELS
    try:
        labels = np.array(read_array(path) if path.suffix == ".npy" else load_plain(path), np.int64)
        if labels.ndim != 1 or not 0 <= labels.min() <= labels.max() < leaves:
            raise ValueError(f"it is no list of labels below {leaves}")
    except Exception as error:  # a damaged pickle can raise any type
        raise CambiumError(f"{path} cannot be read: {error}.") from error
    return labels


def read_facts(folder: Path) -> dict[str, Any]:
    """Return the content of `run.json`."""
    try:
        facts = read_json(folder / RUN)
        if facts["format"] > FORMAT:
            raise CambiumError(f"{folder} has format {facts['format']}. Upgrade Cambium.")
        defining = StreamOptions.model_fields | LearnerOptions.model_fields
        options = {
            name: value for name, value in dict(facts["options"]).items() if name in defining
        }
        return facts | {"options": options, "data": facts["data"]}
    except (ValueError, KeyError, TypeError) as error:
        raise CambiumError(f"{folder / RUN} is damaged ({error!r}).") from error


def find_runs(root: Path) -> list[StoredRun]:
    """Return every run below the folder, with a note for each that cannot be read."""
    records = []
    for file in sorted(root.rglob(ORIGINAL_ACCURACY)):
        if is_hidden(file, root):
            continue
        try:
            records.append(read_run(file.parent))
        except CambiumError as error:
            log.warning("Left out: %s", error)
    return records


def read_run(folder: Path) -> StoredRun:
    """Read the accuracies and parameters of a finished run."""
    try:
        named = folder / PARAMETERS
        parameters = read_json(named if named.exists() else folder / "distribution.json")
        original = read_array(folder / ORIGINAL_ACCURACY).astype(float)
        accuracy = {0: original[:, 0]}
        for file in folder.glob(f"shuffle_*/{SHUFFLED_ACCURACY}"):
            block = int(file.parent.name.removeprefix("shuffle_"))
            accuracy[block] = read_array(file).astype(float).reshape(original.shape)[:, 0]
        return _describe_run(folder, parameters, original[:, 1], dict(sorted(accuracy.items())))
    except (OSError, ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        raise CambiumError(f"The run in {folder} cannot be read ({error!r}).") from error


def _describe_run(
    folder: Path, parameters: dict[str, Any], times: np.ndarray, accuracy: dict[int, np.ndarray]
) -> StoredRun:
    *above, name = ("", "", "", *folder.resolve().parent.parts)[-4:]
    shared: list[Any] = [parameters.get(key) for key in SAME_IN_A_FAMILY]
    if (folder / RUN).exists():
        facts = read_facts(folder)
        options = facts["options"]
        leaves = int(facts["leaves"])
        above = facts["titles"]
        kind = facts["sequence"]
        lengths = "_".join(map(str, options.get("split_length", ())))
        shared += [{key: options.get(key) for key in LearnerOptions.model_fields} | facts["same"]]
        labels_file = f" {Path(options['labels']).name}" if options.get("labels") else ""
    else:
        command = str(parameters.get("Original command", ""))
        match = SEQUENCE.match(name) or SEQUENCE.search(command)
        splits = SPLITS.search(name)
        walked = "ultrametric" if parameters["Temperature"] else "unknown"
        kind = match[0] if match else walked
        lengths = splits[1] if splits else ""
        labels_file = ""
        leaves = int(parameters["Tree Branching"]) ** min(32, int(parameters["Tree Depth"]))
        # Their folders' names do not tell these apart.
        flags = re.findall(r"--(nonlin|lambda|gamma|resnettype)\W+([\w.]+)", command)
        shared += [above, SPLITS.sub("", name.removeprefix(kind)), sorted(flags)]
    if len(times) < 2 or not 2 <= leaves <= 2**15:
        raise ValueError("it has no evaluation, or an impossible number of classes")
    detail = f", T = {parameters['Temperature']:g}" if kind == "ultrametric" else labels_file
    detail += f", S = {lengths.replace('_', ' and ')}" if lengths else ""
    title = re.sub(r"[^\w.-]+", "-", "_".join(filter(None, above)))
    family = f"{title}_{fingerprints.of_json(shared)[:6]}"
    return StoredRun(folder, parameters, family, kind, kind + detail, leaves, times, accuracy)


class UltrametricDir(RunDir):
    """The folder of one repeat, with what is kept beside the authors' files to resume it.

    Its name ends in a hash of the settings, so only the data and the method are left to compare.
    """

    @staticmethod
    def identity_of(settings: dict[str, Any]) -> str:
        return fingerprints.of_json([settings["data"], settings.get("same")])

    def checkpoint_identity(self) -> str | None:
        return self.identity_of(read_facts(self.path)) if self.is_started else None

    def on_conflict(self, names: list[str]) -> None:
        raise CambiumError(f"The data or the method has changed since the run in {self.path}.")

    @property
    def examples(self) -> Path:
        """The file of the artificial examples."""
        return self.path / "examples.npz"

    @property
    def is_started(self) -> bool:
        """Whether Cambium, and not the authors' program, has begun a run here."""
        return (self.path / RUN).is_file()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Report a file that cannot be decoded as damage."""
        try:
            yield
        except (
            ValueError,
            KeyError,
            EOFError,
            zipfile.BadZipFile,
            safetensors.SafetensorError,
        ) as error:
            raise CambiumError(f"The run in {self.path} is damaged ({error}).") from error

    def start(
        self, facts: dict[str, Any], labels: np.ndarray, examples: Examples, initial: Named
    ) -> None:
        """Write the labels, examples and first weights, and last `run.json`."""
        save_file(self.path / OWN_LABELS, labels.astype(np.int16))
        if examples.drawn:
            write_atomically(self.examples, examples.as_file())
        self._save_tensors("initial", initial)
        save_file(self.path / RUN, {"format": FORMAT, **facts})

    def tensors(self, name: str) -> Named | None:
        """Return the "initial" or "checkpoint" tensors, if they were saved."""
        path = self.path / f"{name}.safetensors"
        with self.reading():
            return safetensors.torch.load(read_bytes(path)) if path.exists() else None

    def predictions(self, block: int, shape: tuple[int, int]) -> np.ndarray:
        """Return the predictions so far for a block size, as (evaluations + 1, test examples)."""
        path = self.path / f"predictions_{block}.npy"
        with self.reading():
            return (
                read_array(path).reshape(shape)
                if path.exists()
                else np.full(shape, UNTESTED, np.int16)
            )

    def save_progress(self, predictions: dict[int, np.ndarray], checkpoint: Named) -> None:
        """Save the predictions and then the checkpoint, which is thus never ahead of them."""
        for block, table in predictions.items():
            save_file(self.path / f"predictions_{block}.npy", table)
        self._save_tensors("checkpoint", checkpoint)

    def _save_tensors(self, name: str, tensors: Named) -> None:
        path = self.path / f"{name}.safetensors"
        if tensors:
            plain = {key: t.detach().cpu().contiguous() for key, t in tensors.items()}
            write_atomically(path, safetensors.torch.save(plain))
        else:
            path.unlink(missing_ok=True)
