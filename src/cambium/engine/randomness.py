"""Randomness as a function of seed, stage, phase and position, so that none needs saving."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

JUMP = 0x9E3779B97F4A7C15F39CC0605CEDC835  # the golden ratio in 128 bits, as in PCG64.jumped


def generator(*keys: int | str) -> np.random.Generator:
    words = [zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys]
    return np.random.default_rng([len(words), *words])  # NumPy ignores trailing zeros


class Positions:
    """Independent draws for each position in a stream, at a tenth of a new generator's cost."""

    def __init__(self, *keys: int | str) -> None:
        self._rng = generator(*keys)
        self._start = self._rng.bit_generator.state

    def at(self, position: int) -> np.random.Generator:
        """Valid until the next call."""
        bits: Any = self._rng.bit_generator
        bits.state = self._start
        bits.advance(position * JUMP % 2**128)
        return self._rng


@contextmanager
def torch_seeded(rng: np.random.Generator, device: torch.device) -> Iterator[None]:
    """Seeds initialisation and dropout for the block, then restores the caller's generators."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index])
    states = [each.get_state() for each in generators]
    for each in generators:
        each.manual_seed(rng.bit_generator.random_raw() >> 1)
    try:
        yield
    finally:
        for each, state in zip(generators, states, strict=True):
            each.set_state(state)
