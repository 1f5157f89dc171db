"""Reading other programs' pickles without running what they name."""

import io
import pickle
from pathlib import Path
from typing import Any

from cambium.store.documents import read_bytes

ARRAY_PARTS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy.core.multiarray", "scalar"),
    ("numpy.core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("numpy._core", "numpy.core"), name) not in ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def load_plain(path: Path) -> Any:
    """Unpickle arrays and plain data only. A damaged file can raise any type of error."""
    return _ArraysOnly(io.BytesIO(read_bytes(path)), encoding="latin1").load()
