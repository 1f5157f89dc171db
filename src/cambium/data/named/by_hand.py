"""The datasets that users download by hand: ImageNet, and those of PILOT's tables."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cambium.data.images import ImageSet
from cambium.data.listing import Folder
from cambium.data.named.downloads import first_existing, read_local_copy
from cambium.data.sources import Source
from cambium.data.splits import Splits
from cambium.errors import CambiumError

log = logging.getLogger(__name__)

LINKS = "https://github.com/LAMDA-CL/RevisitingCIL"

ALL_CLASSES = 1000
SUBSET_SEED = 1993


@dataclass(frozen=True)
class FolderDataset:
    """One of PILOT's datasets, which are shared on pages that no program may download from."""

    title: str
    folder: str
    """Its place below the data folder, as PILOT lays it out."""
    classes: int
    images: tuple[int, int]
    """Training and test images in PILOT's split."""
    archive: str
    md5: str
    drive_id: str | None = None
    counts_confirmed: bool = False
    """Counts that are only quoted in papers give a notice, not an error, when they differ."""
    terms: str = ""

    @property
    def summary(self) -> str:
        train, test = self.images
        return (
            f"{self.classes} classes, {train:,} / {test:,} images; by hand, in data/{self.folder}"
        )

    def load(self, data_dir: Path | None) -> Splits:
        train_folder = _find_train_folder(data_dir, self.folder)
        if train_folder is None:
            raise CambiumError(self._how_to_get((data_dir or Path("data")) / self.folder))
        root = train_folder.parent
        train, test = read_local_copy(root)
        classes = (len(train.classes), len(test.classes) if test else 0)
        images = (len(train), len(test) if test else 0)
        difference = (
            f"{root} has {classes[0]} / {classes[1]} classes and {images[0]:,} / {images[1]:,} "
            f"images for training / testing; PILOT's {self.title} has {self.classes} classes and "
            f"{self.images[0]:,} / {self.images[1]:,} images."
        )
        if set(classes) != {self.classes} or (images != self.images and self.counts_confirmed):
            raise CambiumError(f"{difference} To use the folder as it is, give --data {root}.")
        if images != self.images:
            log.warning("%s Results may not be comparable with published ones.", difference)
        return Splits(train, test)

    def _how_to_get(self, root: Path) -> str:
        page = f"https://drive.google.com/file/d/{self.drive_id}/view or " if self.drive_id else ""
        return (
            f"{self.title} is not in {root}. Download {self.archive} (MD5 {self.md5}) from {page}"
            f"the links at {LINKS}, and unpack it to {root}/train/<class>/ and "
            f"{root}/test/<class>/. {self.terms}"
        ).strip()


@dataclass(frozen=True)
class ImageNet:
    """ImageNet-1000 (Russakovsky et al., 2015), or the first classes of PILOT's order.

    It needs a login, and is tested on its validation images.
    """

    classes: int

    @property
    def summary(self) -> str:
        return f"{self.classes} classes of ILSVRC 2012; by hand, in data/imagenet/{{train,val}}"

    def load(self, data_dir: Path | None) -> Splits:
        train = _find_train_folder(data_dir, f"imagenet{self.classes}", "imagenet")
        if train is None:
            raise CambiumError(
                "ImageNet is not here. Download ILSVRC 2012 from https://image-net.org, under its "
                f"terms, and unpack it to {(data_dir or Path('data')) / 'imagenet'} as "
                "train/<WordNet id>/ and val/<WordNet id>/."
            )
        names = [folder.name for folder in Folder(train).image_folders]
        if len(names) not in (self.classes, ALL_CLASSES):
            raise CambiumError(f"{train} has {len(names)} classes, not {self.classes}.")
        order = np.random.RandomState(SUBSET_SEED).permutation(len(names))
        names = sorted(names[index] for index in order[: self.classes])
        return Splits(_read_classes(train, names), _read_classes(train.with_name("val"), names))


def _find_train_folder(data_dir: Path | None, *folders: str) -> Path | None:
    """Look for `train/` in these folders. A given `data_dir` may be the dataset itself."""
    places = [f"{folder}/train" for folder in folders]
    return first_existing(data_dir, [*places, "train"] if data_dir else places)


def _read_classes(folder: Path, names: list[str]) -> ImageSet:
    if missing := [name for name in names if not (folder / name).is_dir()]:
        raise CambiumError(
            f"There is no {folder / missing[0]}: sort each split into class folders."
        )
    labels = {path: name for name in names for path in Folder(folder / name).all_image_paths()}
    return ImageSet.from_names(list(map(Source.file, labels)), list(labels.values()))


BY_HAND = {
    "cub200": FolderDataset(
        "CUB-200", "cub", 200, (9_430, 2_358),
        "cub.zip", "85e342a2d5f941e740193602057df7a5", "1XbUpnWpJPnItt5zQ6sHJnsjPncnNLvWb",
        terms="It is for non-commercial research and teaching.",
    ),
    "imagenet-a": FolderDataset(
        "ImageNet-A", "imagenet-a", 200, (5_981, 1_519),
        "ina.zip", "7f4aaf0b1532b7a0bd670822c152d3c5", "19l52ua_vvTtttgVRziCZJjal0TPE9f2p",
    ),
    "imagenet-r": FolderDataset(
        "ImageNet-R", "imagenet-r", 200, (24_000, 6_000),
        "imagenet-r.zip", "730aa3fb9c7d2ec0b6381c6b23040681", "1SG4TbiL8_DooekztyCVK8mPmfhMo8fkR",
        counts_confirmed=True,
    ),
    "objectnet": FolderDataset(
        "ObjectNet", "objectnet", 200, (26_509, 6_628),
        "objnet.tgz", "63ff7443a47bd682016a8ec59b8cc1bc",
        terms="Its licence forbids tuning a model's parameters on it.",
    ),
    "omnibenchmark": FolderDataset(
        "OmniBenchmark", "omnibenchmark", 300, (89_697, 5_985),
        "omnibenchmark.zip", "f1c30808a707f9197c6c811ea52e5cbb",
        "1AbCP3zBMtv_TDXJypOCnOgX8hJmvJm3u",
        terms="Its licence is CC BY-NC-ND 4.0.",
    ),
    "vtab": FolderDataset(
        "VTAB", "vtab-cil/vtab", 50, (1_796, 8_619),
        "vtab.zip", "a9c37bde6105a2516c900b0c33a437c1", "1xUiwlnx4k0oDhYi26KL5KwrCAya-mvJ_",
    ),
}  # fmt: skip
