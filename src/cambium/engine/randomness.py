"""Randomness as a function of seed, stage, phase and position, so that none needs saving."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

JUMP = 0x9E3779B97F4A7C15F39CC0605CEDC835  # the golden ratio in 128 bits, as in PCG64.jumped

_thread_generator: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)


def generator(*keys: int | str) -> np.random.Generator:
    """Return a generator whose draws follow from the keys alone."""
    words = [zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys]
    return np.random.default_rng([len(words), *words])  # NumPy ignores trailing zeros


class Positions:
    """Independent draws for each position in a stream, at a tenth of a new generator's cost."""

    def __init__(self, *keys: int | str) -> None:
        self._rng = generator(*keys)
        self._start = self._rng.bit_generator.state

    def at(self, position: int) -> np.random.Generator:
        """Return the generator of a position. It is valid until the next call."""
        bits: Any = self._rng.bit_generator
        bits.state = self._start
        bits.advance(position * JUMP % 2**128)
        return self._rng


@contextmanager
def drawing_from(seed: int | None) -> Iterator[None]:
    """Give this thread's `Dropout` a generator of its own, so that workers do not race for one."""
    token = _thread_generator.set(None if seed is None else torch.Generator().manual_seed(seed))
    try:
        yield
    finally:
        _thread_generator.reset(token)


class Dropout(nn.Dropout):
    """Dropout under which, unlike torch's, micro-batches can run side by side on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if (rng := _thread_generator.get()) is None or not self.training:
            return super().forward(x)
        return x * (torch.rand(x.shape, generator=rng) >= self.p) / (1 - self.p)


def torch_generators(device: torch.device) -> list[torch.Generator]:
    """Return the global generators that work on this device draws from: the CPU's and its own."""
    if device.type == "cuda":
        torch.cuda.init()
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    if device.type == "mps":
        mps: Any = SimpleNamespace(  # torch offers this generator only through functions
            get_state=torch.mps.get_rng_state,
            set_state=torch.mps.set_rng_state,
            manual_seed=torch.mps.manual_seed,
        )
        return [torch.default_generator, mps]
    return [torch.default_generator]


@contextmanager
def torch_seeded(rng: np.random.Generator, device: torch.device) -> Iterator[None]:
    """Seed initialisation and dropout for the block, then restore the caller's generators."""
    generators = torch_generators(device)
    states = [each.get_state() for each in generators]
    for each in generators:
        each.manual_seed(rng.bit_generator.random_raw() >> 1)
    try:
        yield
    finally:
        for each, state in zip(generators, states, strict=True):
            each.set_state(state)
