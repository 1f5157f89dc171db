"""Reading the tensors of a checkpoint without running any code that it names."""

import logging
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import timm
import torch
from torch import Tensor

from cambium.errors import CambiumError

log = logging.getLogger(__name__)

EMA_KEYS = ("state_dict_ema", "model_ema")
STATE_KEYS = (*EMA_KEYS, "state_dict", "model", "model_state_dict")  # In timm's order.
MOST_NESTING = 3
DICT_SUBCLASS = re.compile(r"(dict|cfgnode|munch|bunch|box)$", re.IGNORECASE)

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


class _Skipped:
    """Stands in for a class or function that a checkpoint names, and discards its arguments."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _SkippedDict:
    """Stands in for a subclass of dict, since torch's loader fills only plain dicts."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read the state dict in a safetensors file or a torch checkpoint.

    If it is under no usual key, all tensors are returned, with the keys above them as a prefix.
    """
    if not path.is_file():
        raise CambiumError(f"There is no weights file {path}.")
    refusal = f"{path} is not a safetensors file or a torch state dict"
    advice = "Save the weights alone, with torch.save(model.state_dict(), FILE)."
    try:
        content = _load(path)
    except Exception as error:  # torch's loader raises many types on other files.
        raise CambiumError(f"{refusal} ({type(error).__name__}). {advice}") from error
    for key in STATE_KEYS:
        if isinstance(content, Mapping) and any(_tensors_in(content.get(key))):
            content = content[key]
            if key in EMA_KEYS:
                log.warning("Using the averaged (EMA) weights, %r, of %s.", key, path.name)
    if not (tensors := dict(_tensors_in(content))):
        raise CambiumError(f"{refusal}. Opening a whole pickled model would run code. {advice}")
    return timm.models.clean_state_dict(tensors)


def _load(path: Path) -> Any:
    """Load any of the formats, with a stand-in for each object that is not plain data.

    Checkpoints hold NumPy numbers, arguments and configs beside the weights. None is needed.
    """
    with path.open("rb") as file:
        header = file.read(9)
    if header[4:] == b"\0\0\0\0{":  # The length of its JSON header, and the start of that.
        return safetensors.torch.load_file(path)
    if not header.startswith(b"PK"):
        return _read_legacy(path)
    refused = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: list[Any] = [(_stand_in(name), name) for name in refused]
    with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", weights_only=True)


def _stand_in(name: str) -> type:
    return _SkippedDict if DICT_SUBCLASS.search(name) else _Skipped


def _tensors_in(content: Any, depth: int = MOST_NESTING) -> Iterator[tuple[str, Tensor]]:
    """Yield the named tensors of nested dicts. An optimiser's are under numbers, so stay out."""
    if not isinstance(content, Mapping):
        return
    for key, value in content.items():
        if isinstance(key, str) and isinstance(value, Tensor):
            yield key, value
        elif isinstance(key, str) and depth > 1:
            for name, tensor in _tensors_in(value, depth - 1):
                yield f"{key}.{name}", tensor


def _read_legacy(path: Path) -> Any:
    """Read a file of torch before 1.6, such as torchvision's published DenseNet weights.

    Recent torch opens these only by running what they name; this looks up no name in any module.
    The format is five pickles (magic number, version, system, content, storage keys) and then each
    storage's length and bytes. A damaged file can raise any type of error.
    """
    with path.open("rb") as file:
        if _Unpickler(file).load() != torch.serialization.MAGIC_NUMBER:
            raise pickle.UnpicklingError("torch did not write it")
        for _ in ("version", "system"):
            _Unpickler(file).load()
        unpickler = _Unpickler(file, most_bytes=path.stat().st_size)
        content = unpickler.load()
        for key in _Unpickler(file).load():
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

    def __init__(self, file: BinaryIO, most_bytes: int = 0) -> None:
        super().__init__(file, encoding="latin1")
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
        return _stand_in(f"{module}.{name}")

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
