"""MNIST (LeCun, Cortes and Burges), Fashion-MNIST (Xiao, Rasul and Vollgraf) and small digits."""

import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cambium.data.named.downloads import download, download_folder, first_existing
from cambium.data.objects import read_pair
from cambium.data.splits import Splits
from cambium.errors import CambiumError

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


@dataclass(frozen=True)
class Mnist:
    """A dataset in four IDX files.

    Copies are checked by content, since distributions compress the files anew.
    """

    summary: str
    folders: tuple[str, ...]
    """Where a copy may lie below the data folder; torchvision's place first."""
    mirrors: tuple[str, ...]
    md5s: tuple[str, ...]
    classes: tuple[str, ...]
    first_labels: tuple[int, ...]
    """The first training labels, which tell apart two datasets with the same file names."""
    counts: tuple[int, int] = (60_000, 10_000)

    def load(self, data_dir: Path | None) -> Splits:
        paths = [self._find(name, data_dir) for name in FILES]
        train, test = self.counts
        shapes = ((train, 28, 28), (train,), (test, 28, 28), (test,))
        images, labels, test_images, test_labels = map(_read_idx, paths, shapes)
        if tuple(labels[: len(self.first_labels)]) != self.first_labels:
            raise CambiumError(f"{paths[1]} holds the labels of another dataset.")
        return Splits(
            read_pair(images, labels, self.classes),
            read_pair(test_images, test_labels, self.classes),
        )

    def _find(self, name: str, data_dir: Path | None) -> Path:
        folders = [*self.folders, "."] if data_dir else self.folders
        places = [f"{folder}/{name}{ending}" for folder in folders for ending in ("", ".gz")]
        return first_existing(data_dir, places) or download(
            [f"{mirror}{name}.gz" for mirror in self.mirrors],
            self.md5s[FILES.index(name)],
            download_folder(data_dir) / self.folders[0] / f"{name}.gz",
        )


def _read_idx(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)  # 8: unsigned bytes
    size = len(header) + math.prod(shape)
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise CambiumError(f"{path} is damaged ({error}).") from error
    if len(content) != size or not content.startswith(header):
        raise CambiumError(f"{path} is damaged: it should be an IDX file of shape {shape}.")
    return np.frombuffer(content, np.uint8, offset=len(header)).reshape(shape)


MNIST = Mnist(
    summary="10 classes, 60,000 / 10,000 grey 28x28 images",
    folders=("MNIST/raw", "MNIST", "mnist"),
    mirrors=("https://ossci-datasets.s3.amazonaws.com/mnist/", "http://yann.lecun.com/exdb/mnist/"),
    md5s=(
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    classes=tuple("0123456789"),
    first_labels=(5, 0, 4, 1, 9),
)
FASHION_MNIST = Mnist(
    summary="10 classes, 60,000 / 10,000 grey 28x28 images",
    folders=("FashionMNIST/raw", "FashionMNIST", "fashion-mnist", "fashion"),
    mirrors=("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",),
    md5s=(
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    classes=(
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    first_labels=(9, 0, 0, 3, 0),
)


class Digits:
    """The handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, UCI, 1998)."""

    summary = "10 classes, 1,797 grey 8x8 images, unsplit; ships with scikit-learn"

    def load(self, data_dir: Path | None = None) -> Splits:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return Splits(read_pair(digits.images / 16, digits.target))
