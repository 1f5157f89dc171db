"""Copies of modules: frozen as teachers, or trainable as new branches."""

import copy
from typing import TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def frozen_copy(module: Module) -> Module:
    return copy.deepcopy(module).requires_grad_(False).eval()


def trainable_copy(module: Module) -> Module:
    return copy.deepcopy(module).requires_grad_(True)
