"""What an encoder is, and how its features are computed once and then looked up.

Nothing here knows of images. For another kind of input, write an `InputSet` and an `Encoder`.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from typing import Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from cambium import progress
from cambium.encoders.cache import FeatureTable
from cambium.engine import distributed


class InputSet(Protocol):
    """Inputs of one kind, such as an `ImageSet`."""

    @property
    def ids(self) -> Sequence[bytes]:
        """A hash of each input's content, by which the cache knows it."""

    def __len__(self) -> int: ...

    def subset(self, rows: list[int], /) -> Self:
        """Return the inputs at these positions."""


Kind = TypeVar("Kind", bound=InputSet, contravariant=True)


class Encoder(Protocol[Kind]):
    """Turns inputs of one kind into features."""

    def identity(self) -> str | None:
        """Return a key that changes whenever the features would, or None to keep them off disk."""

    def encode(self, inputs: Kind) -> Generator[tuple[slice, Tensor], None, None]:
        """Yield consecutive rows of the inputs, each with their float32 features on the CPU."""


Destinations = Sequence[tuple[FeatureTable, slice]]
"""The tables that new features are added to, each with the columns that it takes."""


class FeatureExtractor:
    """Runs encoders, on those inputs only whose features no table holds yet."""

    def __init__(self, on_disk: bool, shown: bool) -> None:
        self.on_disk = on_disk
        self.shown = shown
        self.remembers = True
        self.encoded = 0  # inputs that went through an encoder, as opposed to being looked up

    def open_table(self, encoder: Encoder[Kind], width: int | None = None) -> FeatureTable:
        """Return a new table for an encoder, with the features that earlier runs left on disk."""
        return FeatureTable(encoder.identity() if self.on_disk else None, width)

    def look_up(self, encoder: Encoder[Kind], inputs: Kind, tables: Destinations) -> Tensor:
        """Return the inputs' features from the first table, after encoding those that it lacks."""
        ids = inputs.ids
        parts = tables[0][0].find(ids)
        is_known = np.zeros(len(ids), bool)
        for positions, _ in parts:
            is_known[positions] = True
        is_known = np.all(distributed.all_gather(is_known), 0)  # all must encode the same inputs
        copies: dict[bytes, list[int]] = {}
        for position in np.flatnonzero(~is_known).tolist():
            copies.setdefault(ids[position], []).append(position)
        if len(copies) == len(ids):
            return self.compute(encoder, inputs, tables)
        if copies:
            missing = inputs.subset([positions[0] for positions in copies.values()])
            encoded = self.compute(encoder, missing, tables)
            counts = torch.tensor([len(positions) for positions in copies.values()])
            parts.append((list(chain(*copies.values())), encoded.repeat_interleave(counts, 0)))
        features = torch.empty(len(ids), *parts[0][1].shape[1:])
        for positions, rows in parts:
            features[torch.from_numpy(np.array(positions))] = rows
        return features

    def compute(self, encoder: Encoder[Kind], inputs: Kind, tables: Destinations = ()) -> Tensor:
        """Encode all the inputs, and add their features to the tables."""
        ids = inputs.ids if tables else []
        result = torch.empty(0)
        with (
            closing(encoder.encode(inputs)) as batches,  # a kept traceback must not keep threads
            progress.bar("Encoding", len(inputs), self.shown) as advance,
        ):
            try:
                for rows, features in batches:
                    # One block for all: small survivors would pin the freed activations' pages.
                    if rows.start == 0:
                        result = torch.empty(len(inputs), *features.shape[1:])
                    result[rows] = features
                    for table, columns in tables:
                        table.add(ids[rows], result[rows, columns])
                    self.encoded += len(features)
                    advance(len(features))
            finally:
                for table, _ in tables:
                    table.flush()  # an interrupted run keeps its work
        return result

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """Use no table in the block: one would grow without end with an endless stream."""
        shown = self.shown
        self.remembers = self.shown = False
        try:
            yield
        finally:
            self.remembers = True
            self.shown = shown
