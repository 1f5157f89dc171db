"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from the authors' Python archives."""

import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cambium.data.images import ImageSet
from cambium.data.named.downloads import (
    checksum_of,
    download,
    download_folder,
    first_existing,
    read_local_copy,
)
from cambium.data.objects import read_pair
from cambium.data.splits import Splits
from cambium.errors import CambiumError
from cambium.store.files import write_atomically
from cambium.store.pickles import load_plain


@dataclass(frozen=True)
class Cifar:
    """One of the two datasets, with the place and the layout of its archive."""

    name: str
    url: str
    md5: str
    folder: str
    """What the archive unpacks to."""
    files: tuple[str, ...]
    """The training batches, then the test batch, then the names."""
    labels_key: str
    names_key: str
    counts: tuple[int, int, int]
    """Classes, training images and test images."""

    @property
    def summary(self) -> str:
        return "{} classes, {:,} / {:,} colour 32x32 images".format(*self.counts)

    def load(self, data_dir: Path | None) -> Splits:
        """Read a copy, and check its counts: many have been saved anew, or as PNG files."""
        if train_folder := first_existing(data_dir, [f"{self.name}/train"]):
            folder = train_folder.parent
            train, test = read_local_copy(folder)
        else:
            folder = self._unpacked(data_dir)
            train, test = self._read_pickles(folder)
        counts = (len(train.classes), len(train), len(test) if test else 0)
        if counts != self.counts:
            raise CambiumError(
                f"{folder} has {counts} classes, training and test images, not {self.counts}."
            )
        return Splits(train, test)

    def _read_pickles(self, folder: Path) -> Splits:
        try:
            *train, test, meta = (_unpickle(folder / name) for name in self.files)
            classes = meta[self.names_key]
            return Splits(self._images(train, classes), self._images([test], classes))
        except (KeyError, ValueError, TypeError) as error:
            raise CambiumError(f"The files in {folder} are not CIFAR's: {error!r}.") from error

    def _images(self, batches: list[dict[str, Any]], classes: list[str]) -> ImageSet:
        pixels = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
        labels = [label for batch in batches for label in batch[self.labels_key]]
        return read_pair(np.stack([pixels[:, c] for c in range(3)], axis=-1), labels, classes)

    def _unpacked(self, data_dir: Path | None) -> Path:
        """Return the folder of pickles, after downloading and unpacking it if necessary."""
        *_, last = self.files
        if data_dir and data_dir.name == self.folder:
            return data_dir
        if last_file := first_existing(data_dir, [f"{self.folder}/{last}"]):
            return last_file.parent
        name = self.url.rpartition("/")[2]
        home = download_folder(data_dir)
        archive = first_existing(data_dir, [name]) or download([self.url], self.md5, home / name)
        if checksum_of(archive) != self.md5:
            raise CambiumError(f"{archive} is damaged: its MD5 should be {self.md5}. Remove it.")
        with tarfile.open(archive) as tar:
            for file in self.files:  # the last file marks the folder as complete
                member = tar.extractfile(f"{self.folder}/{file}")
                write_atomically(home / self.folder / file, member.read() if member else b"")
        return home / self.folder


def _unpickle(path: Path) -> Any:
    try:
        return load_plain(path)
    except Exception as error:  # a damaged pickle can raise any type
        raise CambiumError(
            f"{path} is missing or damaged ({error}). Remove {path.parent} to download it again."
        ) from error


CIFAR10 = Cifar(
    name="cifar10",
    url="https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
    md5="c58f30108f718f92721af3b95e74349a",
    folder="cifar-10-batches-py",
    files=(*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta"),
    labels_key="labels",
    names_key="label_names",
    counts=(10, 50_000, 10_000),
)
CIFAR100 = Cifar(
    name="cifar100",
    url="https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
    md5="eb9058c3a382ffc7106e4002c42a8d85",
    folder="cifar-100-python",
    files=("train", "test", "meta"),
    labels_key="fine_labels",
    names_key="fine_label_names",
    counts=(100, 50_000, 10_000),
)
