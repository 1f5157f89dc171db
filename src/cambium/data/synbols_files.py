"""The HDF5 files of Synbols (Lacoste et al., 2020, arXiv 2009.06415), split as Continuum does."""

import json
from pathlib import Path

import numpy as np

from cambium.data.objects import read_pair
from cambium.data.splits import Splits
from cambium.errors import CambiumError, needs_extra

SUFFIXES = (".h5py", ".h5", ".hdf5")
MAX_BYTES = 2**34  # of pixels


def read_synbols(path: Path) -> Splits:
    """Classes are the sorted `char`s. The test set is the validation column of `split/random`."""
    with needs_extra("Reading HDF5", "synbols"):
        import h5py
    try:
        with h5py.File(path) as file:
            for name in ("x", "y", *(["split/random"] if "split/random" in file else [])):
                linked = not isinstance(file.get(name, getlink=True), h5py.HardLink | None)
                if linked or file[name].external or file[name].is_virtual:
                    raise ValueError(f"{name!r} lies in another file")
                if file[name].nbytes > MAX_BYTES:
                    raise ValueError(f"{name!r} is larger than the limit of 16 GiB")
            labels = [str(json.loads(text)["char"]) for text in file["y"][()]]
            images = read_pair(file["x"][()], labels)
            if "split/random" not in file:
                return Splits(images)
            columns = np.asarray(file["split/random"], bool).reshape(len(images), -1).T
            return Splits(images.subset(columns[0]), images.subset(columns[1]))
    except (OSError, KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
        raise CambiumError(f"{path} is not a Synbols file: {error}") from error
