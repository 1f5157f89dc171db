"""The label streams: a tree over the classes, sequences of its leaves, and their block shuffles."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from cambium.engine import randomness
from cambium.errors import CambiumError
from cambium.experiments.ultrametric.options import MOST_LABELS, UltrametricOptions

LEAST_TRANSITIONS = 10
ORIGINAL = 0


@dataclass(frozen=True)
class Tree:
    """A tree whose leaves are the labels. The leaves below one node are consecutive."""

    ancestors: np.ndarray
    """(depth + 1, leaves): each leaf's node at each level, from itself up to the root."""

    @classmethod
    def regular(cls, depth: int, branching: int) -> Self:
        """Return a tree in which every node has the same number of children."""
        return cls(np.arange(branching**depth) // branching ** np.arange(depth + 1)[:, None])

    @classmethod
    def of_paths(cls, paths: Sequence[Sequence[str]]) -> Self:
        """Return the tree of sorted paths. A leaf above the lowest level is its own only child."""
        depth = max(map(len, paths))
        padded = [(*path, *[""] * (depth - len(path))) for path in paths]
        starts = [
            [one[:length] != other[:length] for one, other in pairwise(padded)]
            for length in range(depth, -1, -1)
        ]
        return cls(np.cumsum([[False, *level] for level in starts], axis=1))

    @property
    def depth(self) -> int:
        return len(self.ancestors) - 1

    @property
    def leaves(self) -> int:
        return self.ancestors.shape[1]

    @property
    def branching(self) -> int:
        """The most children that a node has."""
        levels = pairwise(self.ancestors)
        return max(
            np.bincount(upper[np.unique(lower, return_index=True)[1]]).max()
            for lower, upper in levels
        ).item()

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the first leaf below each ancestor, and its size. Each is (depth + 1, leaves)."""
        sizes = np.array([np.bincount(level)[level] for level in self.ancestors])
        return np.array([np.searchsorted(level, level) for level in self.ancestors]), sizes

    def jumps(self, temperature: float) -> np.ndarray:
        """Return q_k ∝ exp(-k / T) over the distances that have a leaf, as (leaves, depth)."""
        exists = np.diff(self.spans()[1], axis=0).T > 0
        energies = np.where(exists, np.arange(self.depth), np.inf)
        weights = np.exp((energies.min(1, keepdims=True) - energies) / temperature)
        return weights / weights.sum(1, keepdims=True)

    def transitions_from_0(self, temperature: float) -> np.ndarray:
        """Return the probability of a step from leaf 0 to each leaf."""
        at_distance = np.diff(self.spans()[1][:, 0])
        each = self.jumps(temperature)[0] / at_distance.clip(min=1)
        return np.array([0, *each.repeat(at_distance)])

    def lowest_temperature(self, length: int) -> float:
        """Return the lowest temperature at which every transition is expected ten times.

        It follows the authors' rule: steps of 0.01, and a probability of exp(-k / T) for a jump.
        """
        at_distance = np.diff(self.spans()[1], axis=0).max(1)
        for hundredths in range(1, 1001):
            jumps = np.exp(-np.arange(1, self.depth + 1) * 100 / hundredths)
            rarest = min(1 - jumps.sum(), *(jumps / at_distance.clip(min=1)))
            if rarest >= LEAST_TRANSITIONS / length:
                return hundredths / 100
        raise CambiumError(f"No temperature gives each transition ten chances in {length} labels.")

    def walk(
        self, steps: int, temperature: float, rng: np.random.Generator, start: int = 0
    ) -> np.ndarray:
        """Return the leaf after each step. A jump lands on any leaf at its distance alike."""
        firsts, sizes = (each.T.tolist() for each in self.spans())
        jumps = self.jumps(temperature)
        bounds = jumps.cumsum(1)
        bounds[bounds == bounds[:, -1:]] = math.inf  # rounding must not reach an empty distance
        limits = bounds.tolist()
        leaf = start
        visited = np.empty(steps, np.int32)
        for begin in range(0, steps, 2**16):
            draws = rng.random((min(2**16, steps - begin), 2)).tolist()
            part = []
            for how_far, where in draws:
                near, first, size = bisect(limits[leaf], how_far), firsts[leaf], sizes[leaf]
                leaf = first[near + 1] + int(where * (size[near + 1] - size[near]))
                leaf += size[near] if leaf >= first[near] else 0
                part.append(leaf)
            visited[begin : begin + len(part)] = part
        return visited


def generate_labels(
    options: UltrametricOptions, tree: Tree, rng: np.random.Generator
) -> np.ndarray:
    """Return a sequence of labels. The walk and `uniform` start with a further label, 0."""
    kind = options.seqtype
    length = options.seqlength
    if kind == "ultrametric":
        return _walk(options, tree, rng)
    if kind == "uniform":
        return np.append(0, rng.integers(tree.leaves, size=length))
    positions = np.arange(length)
    split = options.split_length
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
    """Return a random child of each chosen node. `parents` has each child's, ascending."""
    return np.searchsorted(parents, chosen) + rng.integers(np.bincount(parents)[chosen])


def _walk(options: UltrametricOptions, tree: Tree, rng: np.random.Generator) -> np.ndarray:
    length = options.seqlength
    temperature = options.temperature
    visits = options.min_state_visit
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
    """Return, for each position, how often its label has come before."""
    order = np.argsort(labels.astype(np.uint16), kind="stable")
    counts = np.bincount(labels)
    visits = np.empty(len(labels), np.int64)
    visits[order] = np.arange(len(labels)) - (counts.cumsum() - counts).repeat(counts)
    return visits


def autocorrelation(labels: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Return P₀(τ), the share of positions whose label comes again τ later."""
    return np.array([np.mean(labels[lag:] == labels[: len(labels) - lag]) for lag in lags])


class Replica(NamedTuple):
    """One copy of the net, which learns the original stream or a shuffled prefix of it."""

    block: int
    """The size of the blocks that are shuffled, or `ORIGINAL`."""
    strides: int
    """It learns this many, and is then tested. The original is tested after each."""


class ShuffleProtocol:
    """Decides the examples and batches of each replica. A stride lies between two tests."""

    def __init__(
        self, options: UltrametricOptions, labels: np.ndarray, classes_of_examples: np.ndarray
    ) -> None:
        self.options = options
        self.labels = labels
        self.tests = options.nbrtest
        leading = options.sequence in ("ultrametric", "uniform")  # these have L + 1 labels
        self.stride = (len(labels) - leading) // self.tests
        # Each label takes the next example of its class. Shuffles move the examples with them.
        counts = np.bincount(classes_of_examples)
        turns = (counts.cumsum() - counts)[labels] + earlier_visits(labels) % counts[labels]
        self.examples = np.argsort(classes_of_examples, kind="stable")[turns].astype(np.int32)
        self.cuts = list(range(options.batch_sz, self.stride, options.batch_sz))
        """Where the batches of a stride start. None reaches into the next, in any replica."""

    def steps(self, replicas: list[Replica]) -> int:
        """Return the number of updates that these replicas take together."""
        return (len(self.cuts) + 1) * sum(replica.strides for replica in replicas)

    def changes(self, replica: Replica) -> bool:
        """Return whether the replica has at least two whole blocks to exchange."""
        return 0 < 2 * replica.block <= replica.strides * self.stride

    def stream(self, replica: Replica) -> np.ndarray:
        """Return the replica's examples. What is left after the last whole block stays in place."""
        prefix = self.examples[: replica.strides * self.stride].copy()
        if self.changes(replica):
            blocks = prefix[: len(prefix) - len(prefix) % replica.block].reshape(-1, replica.block)
            order = randomness.generator(self.options.seed, "shuffle", *replica).permutation(
                len(blocks)
            )
            blocks[:] = blocks[order]
        return prefix

    def batches(self, stride: int) -> list[np.ndarray]:
        """Return the positions in each batch of a stride, with the replayed ones last."""
        fresh = np.split(np.arange(stride * self.stride, (stride + 1) * self.stride), self.cuts)
        if not self.options.memory_sz:
            return fresh
        return [np.append(rows, self._replayed[rows]) if rows[0] else rows for rows in fresh]

    @cached_property
    def _replayed(self) -> np.ndarray:
        """For each position, the earlier one that is replayed beside it, the same in all replicas.

        A reservoir's choices do not depend on what it is offered, so they are drawn once.
        """
        rng = randomness.generator(self.options.seed, "replay")
        capacity = self.options.memory_sz
        positions = np.arange(self.tests * self.stride)
        slots = np.where(positions < capacity, positions, rng.integers(positions + 1))
        starts = positions - positions % self.stride % self.options.batch_sz
        drawn = rng.integers(starts.clip(1, capacity))
        # A slot holds the last position before the batch that was put into it.
        writes = np.sort((slots * len(positions) + positions)[slots < capacity])
        return writes[np.searchsorted(writes, drawn * len(positions) + starts) - 1] % len(positions)
