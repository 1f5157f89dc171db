"""Reading the files of torch before 1.6, such as torchvision's published DenseNet weights.

Recent torch opens them only by running what they name. This reader looks up no name in any module.
The format is five pickles (magic number, version, system, content, storage keys) and then each
storage's length and bytes.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def read_legacy(path: Path, stand_in: Callable[[str], type]) -> Any:
    """Return the content, with `stand_in(name)` for every class but tensors and ordered dicts.

    A damaged file can raise any type of error.
    """
    with path.open("rb") as file:
        if _Unpickler(file, stand_in).load() != torch.serialization.MAGIC_NUMBER:
            raise pickle.UnpicklingError("torch did not write it")
        for _ in ("version", "system"):
            _Unpickler(file, stand_in).load()
        unpickler = _Unpickler(file, stand_in, most_bytes=path.stat().st_size)
        content = unpickler.load()
        for key in _Unpickler(file, stand_in).load():
            storage = unpickler.storages.pop(key)
            length = int.from_bytes(file.read(8), "little")
            filled = file.readinto(storage.view(torch.uint8).numpy().data)
            if (length, filled) != (len(storage), storage.nbytes):
                raise pickle.UnpicklingError("it is cut short")
    if unpickler.storages:
        raise pickle.UnpicklingError("it lacks the values of some tensors")
    return content


class _Unpickler(pickle.Unpickler):
    """Builds tensors as views of empty storages, which the caller fills afterwards."""

    def __init__(
        self, file: BinaryIO, stand_in: Callable[[str], type], most_bytes: int = 0
    ) -> None:
        super().__init__(file, encoding="latin1")
        self.stand_in = stand_in
        self.bytes_left = most_bytes
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in STORAGE_TYPES:
            return STORAGE_TYPES[name]
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: torch.as_strided(
                    storage, size, stride, offset
                )
            case "torch._utils._rebuild_parameter" | "torch.nn.parameter.Parameter":
                return lambda tensor, *_: tensor
        return self.stand_in(f"{module}.{name}")

    def persistent_load(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # The class of a whole pickled model, with its source.
            return identifier[1]
        _, dtype, key, _, length, view = identifier
        if key not in self.storages:
            self.bytes_left -= length * dtype.itemsize
            if self.bytes_left < 0:
                raise pickle.UnpicklingError("its tensors are larger than the file")
            self.storages[key] = torch.empty(length, dtype=dtype)
        if view is not None:
            raise pickle.UnpicklingError("it has a view of a storage")
        return self.storages[key]
