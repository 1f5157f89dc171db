"""The folders and files of the authors' program, with their names and shapes."""

import io
import json
import pickle
import sys
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from cambium.experiments.ultrametric.examples import Examples
from cambium.experiments.ultrametric.options import Options
from cambium.experiments.ultrametric.protocol import ORIGINAL, Protocol, Replica
from cambium.store.files import inside, write_atomically

PARAMETERS, LABELS = "parameters.json", "train_labels_orig.pickle"
ORIGINAL_ACCURACY, SHUFFLED_ACCURACY = "var_original_accuracy.npy", "var_shuffle_accuracy.npy"


def folder_for(options: Options, examples: Examples, learner: str, mark: str) -> Path:
    """The one that ends in `mark`, whichever day it was made on."""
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


def temperature(options: Options) -> float:
    return options.temperature if options.walks else 0.0


def parameters(options: Options, examples: Examples, folder: Path) -> dict[str, Any]:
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


def write(
    folder: Path, protocol: Protocol, examples: Examples, block: int, predictions: np.ndarray
) -> None:
    """Of the original or of one block size. The accuracies go last, and mark it as complete."""
    original, classes = block == ORIGINAL, len(examples.train.classes)
    short, long = ("orig", "original") if original else ("shfl", "shuffle")
    labels, times = protocol.labels.copy(), protocol.stride * np.arange(protocol.tests + 1)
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
        save((folder if original else inside(folder, f"shuffle_{block}")) / name, content)


def save(path: Path, content: Any) -> None:
    file = io.BytesIO()
    if path.suffix == ".npy":
        np.save(file, content)
    elif path.suffix == ".json":
        file.write(json.dumps(content, indent=1).encode())
    else:
        pickle.dump(content, file, protocol=4)
    write_atomically(path, file.getvalue())


def _balanced(right: np.ndarray, examples: Examples) -> np.ndarray:
    """For each row, the mean of the classes' accuracies in percent."""
    labels, sizes = examples.test.labels, np.bincount(examples.test.labels)
    hits = np.array([np.bincount(labels[row], minlength=len(sizes)) for row in right])
    return 100 * (hits[:, sizes > 0] / sizes[sizes > 0]).mean(1)


def _distances(predicted: np.ndarray, examples: Examples) -> np.ndarray:
    """(tests, depth + 3): prediction, label, and how far apart their nodes are at each level."""
    tree, labels = examples.tree, examples.test.labels
    spare = np.arange(tree.leaves, len(examples.train.classes))  # outputs without a leaf
    nodes = np.hstack(
        [tree.ancestors, spare // tree.branching ** np.arange(tree.depth + 1)[:, None]]
    )
    return np.column_stack(
        [predicted, labels, np.abs(nodes[:, predicted] - nodes[:, labels]).T]
    ).astype(float)


def _objects(*columns: list[Any]) -> np.ndarray:
    """A ragged table, which NumPy no longer makes unasked."""
    return np.stack([np.fromiter(column, object, len(column)) for column in columns], 1)
