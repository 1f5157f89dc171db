"""ImageNet-1000 (Russakovsky et al., 2015), which needs a login, and 100 of its classes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cambium.data.images import ImageSet
from cambium.data.listing import Folder
from cambium.data.named.places import first_existing
from cambium.data.sources import Source
from cambium.data.splits import Splits
from cambium.errors import CambiumError

ALL_CLASSES = 1000
SUBSET_SEED = 1993


@dataclass(frozen=True)
class ImageNet:
    """Tested on the validation images. A subset is the first classes of PILOT's order."""

    classes: int

    @property
    def summary(self) -> str:
        return f"{self.classes} classes of ILSVRC 2012; by hand, in data/imagenet/{{train,val}}"

    def load(self, data_dir: Path | None) -> Splits:
        places = [
            f"imagenet{self.classes}/train",
            "imagenet/train",
            *(["train"] if data_dir else []),
        ]
        train = first_existing(data_dir, places)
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
        return Splits(_read(train, names), _read(train.with_name("val"), names))


def _read(folder: Path, names: list[str]) -> ImageSet:
    if missing := [name for name in names if not (folder / name).is_dir()]:
        raise CambiumError(
            f"There is no {folder / missing[0]}: sort each split into class folders."
        )
    files = [(path, name) for name in names for path in Folder(folder / name).all_image_paths()]
    return ImageSet.from_names(
        [Source.file(path) for path, _ in files], [name for _, name in files]
    )
