"""The path integral of Zenke et al., 2017: each weight's part in the fall of the loss."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor


class Path:
    """Follows tensors that an optimiser changes in place."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._start = {name: weight.clone() for name, weight in weights.items()}
        self._last = {name: weight.clone() for name, weight in weights.items()}
        self._gains = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def extend(self, gradients: Mapping[str, Tensor]) -> None:
        """ω -= g Δθ, for the step that was really taken: under momentum it is not -lr g."""
        for name, weight in self._weights.items():
            if name in gradients:
                self._gains[name].addcmul_(gradients[name], self._last[name].sub_(weight))
            self._last[name].copy_(weight)

    def finish(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each name with its ω and its displacement. The path then starts anew."""
        for name, weight in self._weights.items():
            gain, distance = self._gains[name], weight - self._start[name]
            self._gains[name] = torch.zeros_like(gain)
            self._start[name].copy_(weight)
            yield name, gain, distance
