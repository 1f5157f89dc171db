"""Randomness as a function of seed, stage, phase and position, so that none needs saving."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def generator(*keys: int | str) -> np.random.Generator:
    words = [zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys]
    return np.random.default_rng([len(words), *words])  # NumPy ignores trailing zeros


@contextmanager
def torch_seeded(rng: np.random.Generator, device: torch.device) -> Iterator[None]:
    """Seeds initialisation and dropout for the block, then restores the caller's generators."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index])
    states = [each.get_state() for each in generators]
    for each in generators:
        each.manual_seed(int(rng.integers(2**63)))
    try:
        yield
    finally:
        for each, state in zip(generators, states, strict=True):
            each.set_state(state)
