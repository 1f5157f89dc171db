"""`Backbone`: a pre-trained net's description, and the net itself once something needs it."""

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
    def recalled(cls, file: Path) -> Self | None:
        """Read a memo. Return None if it is missing or damaged, or its weights have changed."""
        with contextlib.suppress(CambiumError, OSError, ValueError, TypeError):
            checksum, content = read_json(file)
            if checksum == fingerprints.of_json(content):
                memo = cls.model_validate(content)
                return memo if memo.stamp == files.stamp(memo.path) else None
        return None

    def write(self, file: Path) -> None:
        content = self.model_dump(mode="json")
        with contextlib.suppress(CambiumError, OSError):  # a read-only cache only costs time
            files.inside(files.cache_folder(), file.parent.name)
            text = json.dumps([fingerprints.of_json(content), content])
            files.write_atomically(file, text.encode())

    def read(self) -> StateDict:
        """Read the weights, and refuse them if they are no longer those described."""
        from cambium.nets.checkpoints import read_weights

        weights = read_weights(self.path)
        touched = files.stamp(self.path) != self.stamp
        if touched and tensor_fingerprint(weights) != self.description.fingerprint:
            raise CambiumError(f"The weights in {self.path} have changed while in use.")
        return weights


class Backbone:
    """A pre-trained net that methods share, and that is loaded only when it is first needed.

    A method has it as `engine.backbone`. It is not a module, so the pre-trained weights stay out of
    the method's saved state.

    Args:
        description: What is known without loading the net.
        weights: A function that returns the state dict.
        net: The net, if it is already built.

    Example:
        ```python
        backbone = Backbone.open("vit_tiny_patch16_224.augreg_in21k_ft_in1k")
        head = torch.nn.Linear(backbone.width, 10)
        logits = head(backbone.net(torch.zeros(2, 3, 224, 224)))
        ```
    """

    def __init__(
        self, description: Description, weights: Callable[[], StateDict], net: Net | None = None
    ) -> None:
        self.description = description
        self.weights = weights
        self.device = torch.device("cpu")
        self._net = net
        self._net_device = self.device
        self._lock = threading.Lock()

    @classmethod
    def open(cls, name: str, weights: Path | None = None, size: int | None = None) -> Self:
        """Find a pre-trained backbone, and download it if necessary.

        Args:
            name: A timm name, `hf-hub:owner/repository`, `torchvision:NAME`, or a path.
            weights: A checkpoint to use instead of the published weights.
            size: The side of the input in pixels. It defaults to the weights' own.

        Returns:
            The backbone. One that was opened before loads nothing until its net is used.
        """
        has_local_weights = is_local(name) or weights is not None
        request = [name, weights and str(weights.resolve()), size, version("timm"), MEMO_FORMAT]
        memo_file = files.cache_folder() / "backbones" / f"{fingerprints.of_json(request)}.json"
        # A folder's config.json, like a user's code, may change without the weights.
        may_change = is_local(name) or is_users_own(name)
        if not may_change and (memo := Memo.recalled(memo_file)):
            read = memo.read
            return cls(
                memo.description, cache(lambda: _owned(read())) if has_local_weights else read
            )
        from cambium.nets.building import MismatchError
        from cambium.nets.checkpoints import read_weights
        from cambium.nets.classifiers import unwrap

        architecture, path = locate_backbone(name, weights)
        path = path.absolute()
        stamp = files.stamp(path)
        exact_name = name if name.startswith(HUB_PREFIX) else architecture.name
        tensors = _owned(read_weights(path)) if has_local_weights else read_weights(path)
        hub_name = None if has_local_weights else exact_name
        try:
            backbone = cls.from_weights(architecture, tensors, size, hub_name)
        except MismatchError:
            # A training checkpoint gets no memo, which would stand for all the file's tensors.
            return cls.from_weights(architecture, unwrap(architecture, tensors), size, hub_name)
        memo = Memo(description=backbone.description, path=path, stamp=stamp)
        # Local weights stay in memory: saving must not depend on their file.
        if not has_local_weights:
            backbone.weights = memo.read
        memo.write(memo_file)
        return backbone

    @classmethod
    def untrained(cls, name: str, view: View, seed: int) -> Self:
        """Create a `scratch:` net, whose random weights stand where pre-trained ones would."""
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
        """Build a backbone from a state dict, and measure its width."""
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
        """Return this very backbone, so that copies of a method share its frozen weights."""
        return self

    @property
    def name(self) -> str:
        """The architecture's name, with timm's tag if it has one."""
        return self.description.architecture.name

    @property
    def pretrained(self) -> bool:
        """Whether the weights were trained, and not drawn at random."""
        return not scratch.is_scratch(self.name)

    @property
    def width(self) -> int:
        """The length of the pooled feature, which is what a head takes as its input."""
        return self.description.width

    @property
    def depth(self) -> int:
        """The number of blocks of a plain ViT. Any other net is refused as unsuitable."""
        if self.description.depth is None:
            raise UnsuitableError(f"This method needs a plain ViT, and {self.name} is not one.")
        return self.description.depth

    @property
    def net(self) -> Net:
        """The frozen net that all users of the backbone share. Call it, but never change it.

        Example:
            ```python
            features = backbone.net(pixels)  # float32 (B, backbone.width)
            ```
        """
        with self._lock:
            if self._net is None:
                architecture = self.description.architecture
                self._net = _build(architecture, self.weights(), self.description.size)
            if self._net_device != self.device:
                self._net = self._net.to(self.device)
                self._net_device = self.device
            return self._net

    def trainable_copy(self, only: Callable[[str], bool] = lambda name: True) -> Net:
        """Copy the net for a method to train.

        Args:
            only: Chooses the parameters to train by their names. The others stay the backbone's:
                they are shared, frozen and not saved.

        Returns:
            A net in evaluation mode, whose chosen parameters require gradients.

        Example:
            ```python
            net = backbone.trainable_copy(only=lambda name: "norm" in name)
            ```
        """
        frozen = {name: p for name, p in self.net.named_parameters() if not only(name)}
        net = copy.deepcopy(self.net, {id(parameter): parameter for parameter in frozen.values()})
        for name, parameter in frozen.items():
            path, _, attribute = name.rpartition(".")
            delattr(net.get_submodule(path), attribute)
            net.get_submodule(path).register_buffer(attribute, parameter.detach(), persistent=False)
        return net.requires_grad_(True)


def _build(architecture: Architecture, weights: StateDict, size: int) -> Net:
    """Build the frozen net. An MLP needs no timm, whose import takes longer than its training."""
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
    """Copy the tensors, since safetensors maps a file that its owner may overwrite."""
    return {name: tensor.clone() for name, tensor in weights.items()}
