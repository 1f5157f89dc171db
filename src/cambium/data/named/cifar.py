"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from the authors' Python archives."""

import hashlib
import io
import pickle
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cambium.data.downloads import download
from cambium.data.images import ImageSet
from cambium.data.named.places import download_folder, first_existing
from cambium.data.objects import read_pair
from cambium.data.splits import Splits
from cambium.errors import CambiumError
from cambium.store.files import write_atomically


@dataclass(frozen=True)
class Cifar:
    summary: str
    url: str
    md5: str
    folder: str
    """What the archive unpacks to."""
    files: dict[str, str]
    """The MD5 of each file in it: the training batches, then the test batch, then the names."""
    labels_key: str
    names_key: str

    def load(self, data_dir: Path | None) -> Splits:
        folder = self._unpacked(data_dir)
        *train, test, meta = (self._unpickle(folder / name) for name in self.files)
        classes = meta[self.names_key]
        return Splits(self._images(train, classes), self._images([test], classes))

    def _images(self, batches: list[dict[str, Any]], classes: list[str]) -> ImageSet:
        pixels = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
        labels = [label for batch in batches for label in batch[self.labels_key]]
        return read_pair(np.stack([pixels[:, c] for c in range(3)], axis=-1), labels, classes)

    def _unpickle(self, path: Path) -> dict[str, Any]:
        """Only the authors' own bytes reach the unpickler, and it builds nothing but arrays."""
        content = path.read_bytes() if path.is_file() else b""
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != self.files[path.name]:
            raise CambiumError(
                f"{path} is missing or damaged: its MD5 should be {self.files[path.name]}. "
                f"Remove {path.parent} to get the dataset again."
            )
        return _ArraysOnly(io.BytesIO(content), encoding="latin1").load()

    def _unpacked(self, data_dir: Path | None) -> Path:
        *_, last = self.files
        if data_dir and data_dir.name == self.folder:
            return data_dir
        if found := first_existing(data_dir, [f"{self.folder}/{last}"]):
            return found.parent
        name, home = self.url.rpartition("/")[2], download_folder(data_dir)
        archive = first_existing(data_dir, [name]) or download([self.url], self.md5, home / name)
        try:
            with tarfile.open(archive) as tar:
                for file in self.files:  # the last file marks the folder as complete
                    member = tar.extractfile(f"{self.folder}/{file}")
                    write_atomically(home / self.folder / file, member.read() if member else b"")
        except (tarfile.TarError, KeyError, EOFError, zlib.error) as error:
            raise CambiumError(f"{archive} is damaged ({error}). Remove it.") from error
        return home / self.folder


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "numpy" or name not in ("_reconstruct", "ndarray", "dtype"):
            raise CambiumError(f"A CIFAR file holds arrays, not {module}.{name}.")
        return super().find_class(module, name)


CIFAR10 = Cifar(
    summary="10 classes, 50,000 / 10,000 colour 32x32 images",
    url="https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
    md5="c58f30108f718f92721af3b95e74349a",
    folder="cifar-10-batches-py",
    files={
        "data_batch_1": "c99cafc152244af753f735de768cd75f",
        "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
        "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
        "data_batch_4": "634d18415352ddfa80567beed471001a",
        "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
        "test_batch": "40351d587109b95175f43aff81a1287e",
        "batches.meta": "5ff9c542aee3614f3951f8cda6e48888",
    },
    labels_key="labels",
    names_key="label_names",
)
CIFAR100 = Cifar(
    summary="100 classes, 50,000 / 10,000 colour 32x32 images",
    url="https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
    md5="eb9058c3a382ffc7106e4002c42a8d85",
    folder="cifar-100-python",
    files={
        "train": "16019d7e3df5f24257cddd939b257f8d",
        "test": "f0ef6b0ae62326f3e7ffdfab6717acfc",
        "meta": "7973b15100ade9c7d40fb424638fde48",
    },
    labels_key="fine_labels",
    names_key="fine_label_names",
)
