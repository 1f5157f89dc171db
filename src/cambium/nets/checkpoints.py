"""Reading the tensors of a checkpoint without running any code that it names."""

import logging
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor

from cambium.errors import CambiumError
from cambium.nets.legacy_checkpoints import read_legacy

log = logging.getLogger(__name__)

EMA_KEYS = ("state_dict_ema", "model_ema")
STATE_KEYS = (*EMA_KEYS, "state_dict", "model", "model_state_dict")  # In timm's order.
MOST_NESTING = 3
DICT_SUBCLASS = re.compile(r"(dict|cfgnode|munch|bunch|box)$", re.IGNORECASE)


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
        return read_legacy(path, _stand_in)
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
