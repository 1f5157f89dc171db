"""A tree over the classes, and the random walk on its leaves."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from cambium.errors import CambiumError

LEAST_TRANSITIONS = 10


@dataclass(frozen=True)
class Tree:
    """The leaves are the labels, and those below one node are consecutive."""

    ancestors: np.ndarray
    """(depth + 1, leaves): each leaf's node at each level, from itself up to the root."""

    @classmethod
    def regular(cls, depth: int, branching: int) -> Self:
        return cls(np.arange(branching**depth) // branching ** np.arange(depth + 1)[:, None])

    @classmethod
    def of_paths(cls, paths: Sequence[Sequence[str]]) -> Self:
        """The paths are sorted. A leaf above the lowest level is its own only child."""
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
            np.bincount(up[np.unique(own, return_index=True)[1]]).max() for own, up in levels
        ).item()

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Each (depth + 1, leaves): the first leaf below each ancestor, and how many it has."""
        sizes = np.array([np.bincount(level)[level] for level in self.ancestors])
        return np.array([np.searchsorted(level, level) for level in self.ancestors]), sizes

    def jumps(self, temperature: float) -> np.ndarray:
        """(leaves, depth): q_k ∝ exp(-k / T), over the distances at which there is a leaf."""
        exists = np.diff(self.spans()[1], axis=0).T > 0
        energies = np.where(exists, np.arange(self.depth), np.inf)
        weights = np.exp((energies.min(1, keepdims=True) - energies) / temperature)
        return weights / weights.sum(1, keepdims=True)

    def transitions_from_0(self, temperature: float) -> np.ndarray:
        at_distance = np.diff(self.spans()[1][:, 0])
        each = self.jumps(temperature)[0] / at_distance.clip(min=1)
        return np.array([0, *each.repeat(at_distance)])

    def lowest_temperature(self, length: int) -> float:
        """In steps of 0.01, by the authors' rule, in which a jump has probability exp(-k / T)."""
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
        """The leaves after each step. A jump lands on any leaf at its distance alike."""
        firsts, sizes = (each.T.tolist() for each in self.spans())
        jumps = self.jumps(temperature)
        bounds = jumps.cumsum(1)
        bounds[bounds == bounds[:, -1:]] = math.inf  # rounding must not reach an empty distance
        limits, leaf, visited = bounds.tolist(), start, np.empty(steps, np.int32)
        for begin in range(0, steps, 2**16):
            draws, part = rng.random((min(2**16, steps - begin), 2)).tolist(), []
            for how_far, where in draws:
                near, first, size = bisect(limits[leaf], how_far), firsts[leaf], sizes[leaf]
                leaf = first[near + 1] + int(where * (size[near + 1] - size[near]))
                leaf += size[near] if leaf >= first[near] else 0
                part.append(leaf)
            visited[begin : begin + len(part)] = part
        return visited
