"""Datasets that can be asked for by name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from cambium.data.named.by_hand import BY_HAND, ImageNet
from cambium.data.named.cifar import CIFAR10, CIFAR100
from cambium.data.named.mnist import FASHION_MNIST, MNIST, Digits
from cambium.data.named.synbols import StandIn, Synbols
from cambium.data.splits import Splits
from cambium.errors import CambiumError

NAMED_PREFIX = "named:"

DatasetLoader = Callable[[Path | None], Splits]


class NamedDataset(Protocol):
    """A dataset with a line for the catalogue, which finds or downloads its own files."""

    @property
    def summary(self) -> str: ...

    def load(self, data_dir: Path | None) -> Splits: ...


@dataclass(frozen=True)
class _Registered:
    summary: str
    load: Callable[[Path | None], Splits]


DATASETS: dict[str, NamedDataset] = {
    "cifar10": CIFAR10,
    "cifar100": CIFAR100,
    "digits": Digits(),
    "fashion-mnist": FASHION_MNIST,
    "imagenet100": ImageNet(100),
    "imagenet1000": ImageNet(1000),
    "mnist": MNIST,
    "synbols": Synbols(),
    "synbols-stand-in": StandIn(),
    **BY_HAND,
}


def register_dataset(name: str) -> Callable[[DatasetLoader], DatasetLoader]:
    """Give a dataset a name, under which `--data` and `cambium.run` find it.

    Args:
        name: The name. Case, hyphens and underscores do not matter.

    Returns:
        A decorator for a function that takes `data_dir`, a folder or None, and returns `Splits`.
        The function's docstring describes the dataset in the catalogue.

    Example:
        ```python
        @cambium.register_dataset("inverted-digits")
        def inverted_digits(data_dir):
            digits = sklearn.datasets.load_digits()
            return Splits(read_pair(1 - digits.images / 16, digits.target))
        ```
    """

    def decorate(load: DatasetLoader) -> DatasetLoader:
        if not isinstance(find_dataset(name), _Registered | None):
            raise CambiumError(f"The dataset name {name!r} is taken.")
        DATASETS[name] = _Registered(load.__doc__ or "", load)
        return load

    return decorate


def find_dataset(name: str) -> NamedDataset | None:
    """Look a dataset up. Case, hyphens and underscores do not matter: `CIFAR-100` is `cifar100`."""
    wanted = _plain(name.removeprefix(NAMED_PREFIX))
    return next((dataset for known, dataset in DATASETS.items() if _plain(known) == wanted), None)


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())
