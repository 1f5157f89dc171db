"""The sequences of labels, and how long a label is remembered in one."""

import numpy as np

from cambium.errors import CambiumError
from cambium.experiments.ultrametric.options import MOST_LABELS, Options
from cambium.experiments.ultrametric.trees import Tree


def generate(options: Options, tree: Tree, rng: np.random.Generator) -> np.ndarray:
    """The walk and `uniform` start with a further label, 0."""
    kind, length = options.seqtype, options.seqlength
    if kind == "ultrametric":
        return _walk(options, tree, rng)
    if kind == "uniform":
        return np.append(0, rng.integers(tree.leaves, size=length))
    positions, split = np.arange(length), options.split_length
    nodes = tree.ancestors[0 if kind.endswith("1") else 1]  # a block stays below one of these
    if kind.startswith("ladder"):
        chosen = positions // split[0] % (nodes[-1] + 1)
    elif kind.endswith("2freq"):
        halves = tree.ancestors[max(1, tree.depth - 1)][np.unique(nodes, return_index=True)[1]]
        starts = positions % split[1] % split[0] == 0
        half = rng.integers(halves[-1] + 1, size=length // split[1] + 1)[positions // split[1]]
        chosen = _any_below(halves, half[starts], rng)[starts.cumsum() - 1]
    else:
        chosen = rng.integers(nodes[-1] + 1, size=length // split[0] + 1)[positions // split[0]]
    return _any_below(nodes, chosen, rng)


def _any_below(parents: np.ndarray, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random child of each chosen node; `parents` has each child's, ascending."""
    return np.searchsorted(parents, chosen) + rng.integers(np.bincount(parents)[chosen])


def _walk(options: Options, tree: Tree, rng: np.random.Generator) -> np.ndarray:
    length, temperature, visits = options.seqlength, options.temperature, options.min_state_visit
    labels = np.append(0, tree.walk(length, temperature, rng))
    while np.bincount(labels[: -options.nbrtest], minlength=tree.leaves).min() < visits:
        if len(labels) > min(100 * length, MOST_LABELS // 2):
            raise CambiumError(
                f"After {len(labels):,} steps some label has come fewer than {visits} times. "
                "Raise the temperature or the length."
            )
        labels = np.append(labels, tree.walk(len(labels), temperature, rng, labels[-1]))
    enough = np.flatnonzero(earlier_visits(labels) == visits - 1).max(initial=0)
    # Labels after the last whole stride are never learnt.
    strides = -(-(enough + 1) // options.nbrtest) * options.nbrtest
    return labels[: max(length, strides) + 1]


def earlier_visits(labels: np.ndarray) -> np.ndarray:
    """For each position, how often its label has come before."""
    order, counts = np.argsort(labels.astype(np.uint16), kind="stable"), np.bincount(labels)
    found = np.empty(len(labels), np.int64)
    found[order] = np.arange(len(labels)) - (counts.cumsum() - counts).repeat(counts)
    return found


def autocorrelation(labels: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """P₀(τ), the share of positions whose label comes again τ later."""
    return np.array([np.mean(labels[lag:] == labels[: len(labels) - lag]) for lag in lags])
