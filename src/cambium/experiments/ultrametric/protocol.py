"""What each replica learns: the original stream, or a prefix of it shuffled in blocks."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from cambium.engine import randomness
from cambium.experiments.ultrametric.options import Options
from cambium.experiments.ultrametric.sequences import earlier_visits

ORIGINAL = 0


class Replica(NamedTuple):
    block: int
    """The size of the blocks that are shuffled, or `ORIGINAL`."""
    strides: int
    """It learns this many, and is then tested. The original is tested after each."""


class Protocol:
    def __init__(
        self, options: Options, labels: np.ndarray, classes_of_examples: np.ndarray
    ) -> None:
        self.options, self.labels, self.tests = options, labels, options.nbrtest
        leading = options.sequence in ("ultrametric", "uniform")  # these have L + 1 labels
        self.stride = (len(labels) - leading) // self.tests
        # Each label takes the next example of its class. Shuffles move the examples with them.
        counts = np.bincount(classes_of_examples)
        turns = (counts.cumsum() - counts)[labels] + earlier_visits(labels) % counts[labels]
        self.examples = np.argsort(classes_of_examples, kind="stable")[turns].astype(np.int32)
        self.cuts = list(range(options.batch_sz, self.stride, options.batch_sz))
        """Where the batches of a stride start. None reaches into the next, in any replica."""

    def steps(self, replicas: list[Replica]) -> int:
        return (len(self.cuts) + 1) * sum(replica.strides for replica in replicas)

    def changes(self, replica: Replica) -> bool:
        """False where there are not two whole blocks to exchange."""
        return 0 < 2 * replica.block <= replica.strides * self.stride

    def stream(self, replica: Replica) -> np.ndarray:
        """Its examples. What is left after the last whole block stays in place."""
        prefix = self.examples[: replica.strides * self.stride].copy()
        if self.changes(replica):
            blocks = prefix[: len(prefix) - len(prefix) % replica.block].reshape(-1, replica.block)
            order = randomness.generator(self.options.seed, "shuffle", *replica).permutation(
                len(blocks)
            )
            blocks[:] = blocks[order]
        return prefix

    def batches(self, stride: int) -> list[np.ndarray]:
        """The positions in each batch of this stride, from 0; those replayed come last."""
        fresh = np.split(np.arange(stride * self.stride, (stride + 1) * self.stride), self.cuts)
        if not self.options.memory_sz:
            return fresh
        return [np.append(rows, self._replayed[rows]) if rows[0] else rows for rows in fresh]

    @cached_property
    def _replayed(self) -> np.ndarray:
        """For each position, the earlier one that is replayed beside it, the same in all replicas.

        A reservoir's choices do not depend on what it is offered, so they are drawn once.
        """
        rng, capacity = randomness.generator(self.options.seed, "replay"), self.options.memory_sz
        positions = np.arange(self.tests * self.stride)
        slots = np.where(positions < capacity, positions, rng.integers(positions + 1))
        starts = positions - positions % self.stride % self.options.batch_sz
        drawn = rng.integers(starts.clip(1, capacity))
        # A slot holds the last position before the batch that was put into it.
        writes = np.sort((slots * len(positions) + positions)[slots < capacity])
        return writes[np.searchsorted(writes, drawn * len(positions) + starts) - 1] % len(positions)
