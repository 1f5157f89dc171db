"""Synbols (Lacoste et al., 2020, arXiv 2009.06415): its files, and a stand-in drawn here.

The named dataset has the characters of the CVPR 2021 continual learning challenge.
"""

import json
import subprocess
import warnings
from pathlib import Path

import numpy as np

from cambium import progress
from cambium.data.named.downloads import download, download_folder, first_existing
from cambium.data.objects import read_pair
from cambium.data.splits import Splits
from cambium.errors import CambiumError, needs_extra
from cambium.store.files import replacing

SYNBOLS_SUFFIXES = (".h5py", ".h5", ".hdf5")
MOST_PIXEL_BYTES = 2**34

SYNBOLS_FILE = "default_n=100000_2020-Oct-19.h5py"
SYNBOLS_URL = (
    f"https://github.com/ElementAI/synbols-resources/raw/master/datasets/generated/{SYNBOLS_FILE}"
)
SHA256 = "79ebbc412adbfc887e0df485185938af07385e7e2e37c598318841028f192807"

STAND_IN = "synbols-stand-in.h5py"
STAND_IN_IMAGES = 100_000
# The package's English is lower case with accents. Its table of them ships only in its container.
CHARACTERS = "abcdefghijklmnopqrstuvwxyzàáâãäåæçèéêëíñòóôöøùúü"
NOT_LETTERS = ("Symbol", "Dingbats", "D050000L", "Math", " SC", "Initials", "Titling")


def read_synbols(path: Path) -> Splits:
    """Read an HDF5 file as Continuum does.

    The classes are the sorted `char`s. The test set is the validation column of `split/random`.
    """
    with needs_extra("Reading HDF5", "synbols"):
        import h5py
    try:
        with h5py.File(path) as file:
            has_splits = "split/random" in file
            for name in ("x", "y", "split/random") if has_splits else ("x", "y"):
                linked = not isinstance(file.get(name, getlink=True), h5py.HardLink | None)
                if linked or file[name].external or file[name].is_virtual:
                    raise ValueError(f"{name!r} lies in another file")
                if file[name].nbytes > MOST_PIXEL_BYTES:
                    raise ValueError(f"{name!r} is larger than the limit of 16 GiB")
            labels = [str(json.loads(text)["char"]) for text in file["y"][()]]
            images = read_pair(file["x"][()], labels)
            if not has_splits:
                return Splits(images)
            columns = np.asarray(file["split/random"], bool).reshape(len(images), -1).T
            return Splits(images.subset(columns[0]), images.subset(columns[1]))
    except (OSError, KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
        raise CambiumError(f"{path} is not a Synbols file: {error}") from error


class Synbols:
    """The challenge's own file, which is downloaded."""

    summary = "48 characters, 60,000 / 20,000 colour 32x32 images"

    def load(self, data_dir: Path | None) -> Splits:
        try:
            target = download_folder(data_dir) / SYNBOLS_FILE
            path = first_existing(data_dir, [SYNBOLS_FILE]) or download(
                [SYNBOLS_URL], SHA256, target, "SHA256"
            )
        except CambiumError as error:
            raise CambiumError(
                f"{error} Or draw an equivalent: --data synbols-stand-in."
            ) from error
        return read_synbols(path)


class StandIn:
    """A file like the challenge's, which is drawn on first use."""

    summary = "the same sizes, drawn once by the synbols package in this machine's fonts"

    def load(self, data_dir: Path | None) -> Splits:
        path = first_existing(data_dir, [STAND_IN])
        return read_synbols(path or draw(download_folder(data_dir) / STAND_IN, STAND_IN_IMAGES))


def draw(path: Path, count: int) -> Path:
    """Draw a file with the package's default attributes, split 60 / 20 / 20."""
    with (
        needs_extra("Drawing Synbols", "synbols-stand-in"),
        warnings.catch_warnings(action="ignore"),
    ):
        import h5py
        from synbols.generate import basic_attribute_sampler
        from synbols.utils import Alphabet

    sample = basic_attribute_sampler(alphabet=Alphabet("english", _fonts(), list(CHARACTERS)))
    pixels = np.empty((count, 32, 32, 3), np.uint8)
    attributes = []
    with progress.bar("Drawing", count) as advance:
        for seed in range(count):
            image = sample(seed)
            pixels[seed] = image.make_image()
            attributes.append(json.dumps(image.attribute_dict()))
            advance(1)
    with replacing(path) as temporary, h5py.File(temporary, "w") as file:
        file["x"] = pixels
        file["y"] = attributes
        file["split/random"] = np.eye(3, dtype=bool)[np.resize([0, 0, 0, 1, 2], count)]
    return path


def _fonts() -> list[str]:
    """Return the families that have every character, as fontconfig lists them."""
    wanted = ":charset=" + " ".join(f"{ord(character):x}" for character in CHARACTERS)
    command = ["fc-list", "--format=%{family[0]}\\n", wanted]
    listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    fonts = {name for name in listed.splitlines() if not any(part in name for part in NOT_LETTERS)}
    if not fonts:
        raise CambiumError("fc-list finds no font with accented Latin letters. Install some.")
    return sorted(fonts)
