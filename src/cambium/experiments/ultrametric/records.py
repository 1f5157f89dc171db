"""Finished runs as they lie on disk, ours and the authors' program's. No pickle runs any code."""

import logging
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cambium.errors import CambiumError
from cambium.experiments.ultrametric.options import Learning, Stream
from cambium.experiments.ultrametric.outputs import (
    LABELS,
    ORIGINAL_ACCURACY,
    PARAMETERS,
    SHUFFLED_ACCURACY,
)
from cambium.store import fingerprints
from cambium.store.documents import read_array, read_json
from cambium.store.files import is_hidden
from cambium.store.pickles import load_plain

log = logging.getLogger(__name__)

FORMAT, RUN, OWN_LABELS = 1, "run.json", "labels.npy"
SEQUENCE = re.compile(r"ultrametric|uniform|(ladder|random)_blocks[12](_2freq)?|own")
SPLITS = re.compile(r"_splitlengths?(\d+(?:_\d+)?)")
SAME_IN_A_FAMILY = (
    *("Dataset", "Tree Depth", "Sequence Length", "Number of tests", "Replay Memory Size"),
    *("Learning rate", "Optimizer", "Minibatches Size", "Loss function", "Flips ratio"),
)


@dataclass(frozen=True)
class Record:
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
    path = folder / OWN_LABELS if (folder / OWN_LABELS).exists() else folder / LABELS
    try:
        labels = np.array(read_array(path) if path.suffix == ".npy" else load_plain(path), np.int64)
        if labels.ndim != 1 or not 0 <= labels.min() <= labels.max() < leaves:
            raise ValueError(f"it is no list of labels below {leaves}")
    except Exception as error:  # a damaged pickle can raise any type
        raise CambiumError(f"{path} cannot be read: {error}.") from error
    return labels


def read_facts(folder: Path) -> dict[str, Any]:
    """The content of `run.json`."""
    try:
        facts = read_json(folder / RUN)
        if facts["format"] > FORMAT:
            raise CambiumError(f"{folder} has format {facts['format']}. Upgrade Cambium.")
        defining = Stream.model_fields | Learning.model_fields
        options = {
            name: value for name, value in dict(facts["options"]).items() if name in defining
        }
        return facts | {"options": options, "data": facts["data"]}
    except (ValueError, KeyError, TypeError) as error:
        raise CambiumError(f"{folder / RUN} is damaged ({error!r}).") from error


def find(root: Path) -> list[Record]:
    """Every run below the folder. One that cannot be read gets a note."""
    records = []
    for file in sorted(root.rglob(ORIGINAL_ACCURACY)):
        if is_hidden(file, root):
            continue
        try:
            records.append(read(file.parent))
        except CambiumError as error:
            log.warning("Left out: %s", error)
    return records


def read(folder: Path) -> Record:
    try:
        named = folder / PARAMETERS
        parameters = read_json(named if named.exists() else folder / "distribution.json")
        original = read_array(folder / ORIGINAL_ACCURACY).astype(float)
        accuracy = {0: original[:, 0]}
        for file in folder.glob(f"shuffle_*/{SHUFFLED_ACCURACY}"):
            block = int(file.parent.name.removeprefix("shuffle_"))
            accuracy[block] = read_array(file).astype(float).reshape(original.shape)[:, 0]
        return _described(folder, parameters, original[:, 1], dict(sorted(accuracy.items())))
    except (OSError, ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        raise CambiumError(f"The run in {folder} cannot be read ({error!r}).") from error


def _described(
    folder: Path, parameters: dict[str, Any], times: np.ndarray, accuracy: dict[int, np.ndarray]
) -> Record:
    *above, name = ("", "", "", *folder.resolve().parent.parts)[-4:]
    shared: list[Any] = [parameters.get(key) for key in SAME_IN_A_FAMILY]
    if (folder / RUN).exists():
        facts = read_facts(folder)
        options, leaves, above = facts["options"], int(facts["leaves"]), facts["titles"]
        kind, lengths = facts["sequence"], "_".join(map(str, options.get("split_length", ())))
        shared += [{key: options.get(key) for key in Learning.model_fields} | facts["same"]]
        own = f" {Path(options['labels']).name}" if options.get("labels") else ""
    else:
        command = str(parameters.get("Original command", ""))
        found, splits = SEQUENCE.match(name) or SEQUENCE.search(command), SPLITS.search(name)
        walked = "ultrametric" if parameters["Temperature"] else "unknown"
        kind, lengths, own = found[0] if found else walked, splits[1] if splits else "", ""
        leaves = int(parameters["Tree Branching"]) ** min(32, int(parameters["Tree Depth"]))
        # Their folders' names do not tell these apart.
        flags = re.findall(r"--(nonlin|lambda|gamma|resnettype)\W+([\w.]+)", command)
        shared += [above, SPLITS.sub("", name.removeprefix(kind)), sorted(flags)]
    if len(times) < 2 or not 2 <= leaves <= 2**15:
        raise ValueError("it has no evaluation, or an impossible number of classes")
    detail = f", T = {parameters['Temperature']:g}" if kind == "ultrametric" else own
    detail += f", S = {lengths.replace('_', ' and ')}" if lengths else ""
    title = re.sub(r"[^\w.-]+", "-", "_".join(filter(None, above)))
    family = f"{title}_{fingerprints.of_json(shared)[:6]}"
    return Record(folder, parameters, family, kind, kind + detail, leaves, times, accuracy)
