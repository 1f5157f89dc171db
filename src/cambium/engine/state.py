"""State whose shape is not known from the layout alone."""

from typing import Any

import torch
from torch import Tensor, nn

from cambium.data.transfers import to_device


def padded_like(like: Tensor, old: Tensor | None) -> Tensor:
    """Return zeros like a tensor, with the values from before it grew in their corner."""
    padded = torch.zeros_like(like)
    if old is not None:
        padded[tuple(map(slice, old.shape))] = to_device(old, like.device)
    return padded


class VariableState(nn.Module):
    """Named tensors that are saved with their module and loaded at their saved shape.

    They stay where they are put: `.to(device)` does not move them, and loading leaves them on
    the CPU.

    Args:
        **tensors: The first contents of `tensors`, a dict that may be changed freely.

    Example:
        ```python
        self.kept = cambium.VariableState(features=torch.zeros(0, width))  # in __init__
        self.kept.tensors["features"] = torch.cat([self.kept.tensors["features"], features])
        ```
    """

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        self.tensors = tensors

    def restored(self) -> None:
        """Drop whatever was derived from the former tensors, after loading."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self.tensors.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        keys = (key for key in state_dict if key.startswith(prefix))
        self.tensors = {key.removeprefix(prefix): state_dict[key].cpu().clone() for key in keys}
        self.restored()


class NamedTensors(VariableState):
    """A value for each entry of some parameters, which follows them as they grow or move."""

    def like(self, name: str, parameter: Tensor) -> Tensor:
        """Return the tensor of that name, to be changed in place. New entries are zero."""
        old = self.tensors.get(name)
        if old is None or _layout(old) != _layout(parameter):
            self.tensors[name] = padded_like(parameter, old)
        return self.tensors[name]


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.device
