"""A pre-trained net's identity, and the net itself once something needs it."""

import contextlib
import copy
import json
import threading
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Self

import torch
from pydantic import BaseModel

from cambium.data.view import View
from cambium.errors import CambiumError, UnsuitableError
from cambium.nets import scratch
from cambium.nets.locating import (
    HUB_PREFIX,
    Architecture,
    Description,
    is_local,
    is_users_own,
    locate_backbone,
)
from cambium.nets.net import MLP, Net
from cambium.nets.vit import ViT
from cambium.store import files, fingerprints
from cambium.store.documents import read_json
from cambium.tensors import tensor_fingerprint

MEMO_FORMAT = 2  # Raise it when the same request comes to mean another architecture or view.


StateDict = Mapping[str, torch.Tensor]


class Memo(BaseModel):
    """A backbone's description in the cache, so that a run on cached features needs no net."""

    description: Description
    path: Path
    stamp: tuple[int, ...]

    @classmethod
    def recalled(cls, memo: Path) -> Self | None:
        """None if the memo is missing or damaged, or its weights' file has changed."""
        with contextlib.suppress(CambiumError, OSError, ValueError, TypeError):
            checksum, content = read_json(memo)
            if checksum == fingerprints.of_json(content):
                known = cls.model_validate(content)
                return known if known.stamp == files.stamp(known.path) else None
        return None

    def write(self, memo: Path) -> None:
        content = self.model_dump(mode="json")
        with contextlib.suppress(CambiumError, OSError):  # a read-only cache only costs time
            files.inside(files.cache_folder(), memo.parent.name)
            text = json.dumps([fingerprints.of_json(content), content])
            files.write_atomically(memo, text.encode())

    def read(self) -> StateDict:
        from cambium.nets.checkpoints import read_weights

        weights = read_weights(self.path)
        touched = files.stamp(self.path) != self.stamp
        if touched and tensor_fingerprint(weights) != self.description.fingerprint:
            raise CambiumError(f"The weights in {self.path} have changed while in use.")
        return weights


class Backbone:
    """Not a module: a method that holds one leaves the pre-trained weights out of its state."""

    def __init__(
        self, description: Description, weights: Callable[[], StateDict], net: Net | None = None
    ) -> None:
        self.description, self.weights = description, weights
        self.device = torch.device("cpu")
        self._net, self._placed = net, self.device
        self._lock = threading.Lock()

    @classmethod
    def open(cls, name: str, weights: Path | None = None, size: int | None = None) -> Self:
        """See `locate_backbone` for the forms of `name`. `size` defaults to the weights' own."""
        local = is_local(name) or weights is not None
        request = [name, weights and str(weights.resolve()), size, version("timm"), MEMO_FORMAT]
        memo = files.cache_folder() / "backbones" / f"{fingerprints.of_json(request)}.json"
        # A folder's config.json, like a user's code, may change without the weights.
        if not (is_local(name) or is_users_own(name)) and (known := Memo.recalled(memo)):
            read = known.read
            return cls(known.description, cache(lambda: _owned(read())) if local else read)
        from cambium.nets.building import MismatchError
        from cambium.nets.checkpoints import read_weights
        from cambium.nets.classifiers import unwrap

        architecture, path = locate_backbone(name, weights)
        path, stamp = path.absolute(), files.stamp(path)
        exact = name if name.startswith(HUB_PREFIX) else architecture.name
        tensors = _owned(read_weights(path)) if local else read_weights(path)
        hub_name = None if local else exact
        try:
            built = cls.from_weights(architecture, tensors, size, hub_name)
        except MismatchError:
            # A training checkpoint gets no memo, which would stand for all the file's tensors.
            return cls.from_weights(architecture, unwrap(architecture, tensors), size, hub_name)
        known = Memo(description=built.description, path=path, stamp=stamp)
        if not local:  # local weights stay in memory: saving must not depend on their file
            built.weights = known.read
        known.write(memo)
        return built

    @classmethod
    def untrained(cls, name: str, view: View, seed: int) -> Self:
        """A `scratch:` net for this view. Its random weights stand where pre-trained ones would."""
        architecture = Architecture(name=name.lower(), view=view)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return cls.from_weights(
                architecture, scratch.create_untrained(architecture).state_dict()
            )

    @classmethod
    def from_weights(
        cls,
        architecture: Architecture,
        weights: StateDict,
        size: int | None = None,
        hub_name: str | None = None,
    ) -> Self:
        size = size or architecture.view.size
        try:
            net = _build(architecture, weights, size)
            with torch.no_grad():
                width = net.model(torch.zeros(1, architecture.view.channels, size, size)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            message = f"{architecture.name} cannot take images of {size} pixels: {error}"
            raise CambiumError(message) from error
        description = Description(
            architecture=architecture,
            hub_name=hub_name,
            fingerprint=tensor_fingerprint(weights),
            size=size,
            width=width,
            depth=len(net.model.blocks) if isinstance(net, ViT) else None,
        )
        return cls(description, lambda: weights, net)

    def __deepcopy__(self, memo: object) -> Self:
        """Snapshots of a method share its frozen weights."""
        return self

    @property
    def name(self) -> str:
        return self.description.architecture.name

    @property
    def pretrained(self) -> bool:
        return not scratch.is_scratch(self.name)

    @property
    def width(self) -> int:
        return self.description.width

    @property
    def depth(self) -> int:
        if self.description.depth is None:
            raise UnsuitableError(f"This method needs a plain ViT, and {self.name} is not one.")
        return self.description.depth

    @property
    def net(self) -> Net:
        """The shared frozen net. Call it; never change it."""
        with self._lock:
            if self._net is None:
                known = self.description
                self._net = _build(known.architecture, self.weights(), known.size)
            if self._placed != self.device:
                self._net, self._placed = self._net.to(self.device), self.device
            return self._net

    def trainable_copy(self, only: Callable[[str], bool] = lambda name: True) -> Net:
        """Parameters whose names are not chosen stay the backbone's: shared, and not saved."""
        frozen = {name: p for name, p in self.net.named_parameters() if not only(name)}
        net = copy.deepcopy(self.net, {id(parameter): parameter for parameter in frozen.values()})
        for name, parameter in frozen.items():
            path, _, attribute = name.rpartition(".")
            delattr(net.get_submodule(path), attribute)
            net.get_submodule(path).register_buffer(attribute, parameter.detach(), persistent=False)
        return net.requires_grad_(True)


def _build(architecture: Architecture, weights: StateDict, size: int) -> Net:
    """An MLP is built without importing timm, which takes longer than it takes to train."""
    if not scratch.is_scratch(architecture.name):
        from cambium.nets.building import build

        return build(architecture, weights, size)
    with torch.random.fork_rng(devices=[]):
        model = scratch.create_untrained(architecture)
    model.load_state_dict(weights)
    if type(model) is torch.nn.Sequential:
        return MLP(model).requires_grad_(False).eval()
    from cambium.nets.building import wrapped

    return wrapped(model)


def _owned(weights: StateDict) -> StateDict:
    """safetensors maps the file, which its owner may overwrite."""
    return {name: tensor.clone() for name, tensor in weights.items()}
